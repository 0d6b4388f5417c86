import sys

import pytest

from flowprofile.stream.errors import MissingExtraError, require_extra


@pytest.mark.parametrize("load", [True, False])
def test_missing_module_names_feature_and_extra(load):
    require_extra("MQTT", "mqtt", "json", load=load)
    with pytest.raises(MissingExtraError, match=r"MQTT needs the 'mqtt' extra"):
        require_extra("MQTT", "mqtt", "json", "flowprofile_absent_module", load=load)


def test_broken_module_is_detected_only_when_loaded(tmp_path, monkeypatch):
    (tmp_path / "broken_extra.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    require_extra("MQTT", "mqtt", "broken_extra", load=False)
    assert "broken_extra" not in sys.modules
    with pytest.raises(MissingExtraError):
        require_extra("MQTT", "mqtt", "broken_extra")
