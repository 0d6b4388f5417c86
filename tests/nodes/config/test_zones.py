"""Zones, masks and `stall_after`."""

import re

import numpy as np
import pytest

from flowprofile.nodes import Settings, load_settings
from flowprofile.nodes.core.errors import SettingsError

CORNER = [[0, 0], [0.5, 0], [0, 0.5]]
FULL_FRAME = [[0, 0], [1, 0], [1, 1], [0, 1]]


def test_toml_and_python_give_equal_settings(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text(
        "[masks]\nclock = [[0.9, 0], [1, 0], [1, 0.1]]\n"
        '[cameras.a]\nrhythm_zone = "Tür 1"\nstall_after = "1.5 min"\n'
        '[cameras.a.zones]\n"Tür 1" = [[0, 0], ["0.5", 0], [0, 0.5]]\n',
        encoding="utf-8",
    )
    table = {"zones": {"Tür 1": np.array(CORNER)}, "rhythm_zone": "Tür 1", "stall_after": 90}
    expected = Settings(masks={"clock": [(0.9, 0), (1, 0), (1, 0.1)]}, cameras={"a": table})
    assert load_settings(path).get_camera("a") == expected.get_camera("a")
    assert [expected.get_camera(name).zone_names for name in "ab"] == [["Tür 1"], ["all"]]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"zones": {"z": CORNER[:2]}}, "zone 'z': a polygon is a list of 3"),
        ({"zones": {"z": [0, 0, 1, 1]}}, "a polygon is a list"),
        ({"zones": {"z": ["00", "10", "01"]}}, "a polygon is a list"),
        ({"zones": {"z": CORNER * 400}}, "3 to 1000 points"),
        ({"masks": {"m": [[0, 0], [640, 0], [0, 40]]}}, "mask 'm': [640, 0] is outside"),
        ({"masks": {"m": [[0, 0], [1, 0], [0, float("nan")]]}}, "is outside"),
        ({"zones": {"z": [[0, 0], [0.5, 0.5], [1, 1]]}}, "all 3 points are collinear"),
        ({"masks": [CORNER]}, "masks must be a table, by name"),
        ({"zones": {"a/b": CORNER}}, "cannot be a name"),
        ({"zones": {"door": CORNER, "Door": CORNER}}, "differ only in case"),
        ({"zones": {str(n): CORNER for n in range(65)}}, "at most 64 zones"),
        ({"zones": {"z": CORNER}, "rhythm_zone": "y"}, "'y' is not one of its zones ('z')"),
        ({"zones": {"z": CORNER}, "masks": {"m": CORNER}}, "cover all of zone 'z'"),
        ({"masks": {"m": FULL_FRAME}}, "cover all of the frame"),
        ({"stall_after": 0}, "stall_after is a time above 0"),
        ({"stall_after": "soon"}, "stall_after is a time above 0"),
        ({"stall_after": 5, "events": False}, "needs events = true"),
    ],
)
def test_invalid_value_error_names_the_camera_and_setting(table, cause):
    with pytest.raises(SettingsError, match=f"^camera 'a': .*{re.escape(cause)}"):
        Settings(cameras={"a": table})
