import pytest

from flowprofile.tools.validation import soak
from flowprofile.tools.validation.soak import ResourceUsage, SoakMeasurements
from support.rtsp import REPOSITORY_ROOT


def get_failed_criteria(measurements, outage_count):
    results = soak.evaluate_thresholds(measurements, outage_count)
    return [text.partition(":")[0] for text, passed in results if not passed]


@pytest.mark.slow
def test_short_run_interrupts_camera_and_records_recovery(monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    monkeypatch.setattr(soak, "RECOVERY_TIMEOUT_S", 60)
    measurements = soak.run_soak(camera_count=2, duration_s=3, outage_count=1)
    assert measurements.recovery_count == 1 and len(measurements.statuses) == 2
    assert min(measurements.latencies_s) > 0 and measurements.usage[-1].thread_count > 4


@pytest.mark.parametrize(
    ("growth_rates", "latency_s", "recovery_count", "expected"),
    [
        ((0, 0, 0), 0.01, 9, []),
        ((0, 0, 0), 0.01, 8, ["reconnects"]),
        ((1, 0, 0), 0.01, 9, ["memory"]),
        ((0, 1, 0), 0.01, 9, ["threads"]),
        ((0, 0, 1), 0.01, 9, ["descriptors"]),
        ((0, 0, 0), 0.04, 9, ["frame read to summary received"]),
    ],
)
def test_each_defect_fails_only_its_criterion(growth_rates, latency_s, recovery_count, expected):
    usage = [
        ResourceUsage(*(min(step, 10) * 20 + step * rate for rate in growth_rates))
        for step in range(100)
    ]
    measurements = SoakMeasurements(usage, [latency_s] * 100, recovery_count=recovery_count)
    assert get_failed_criteria(measurements, outage_count=9) == expected


@pytest.mark.parametrize("exponent", [1, 0.5, 0.4], ids=["linear", "concave", "early"])
def test_memory_growth_from_672_to_766_mb_fails(exponent):
    usage = [ResourceUsage(672 + 94 * (step / 99) ** exponent, 9, 9) for step in range(100)]
    assert get_failed_criteria(SoakMeasurements(usage, [0.01] * 100), outage_count=0) == ["memory"]
