import pytest

from vllm_accel import settings
from vllm_accel.settings import AUX_LAYERS, DISABLE_PATCHES, MODE, SettingError


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        (MODE, " Report\r", "report"),
        (MODE, "  ", "on"),
        (AUX_LAYERS, "2,30,58", (2, 30, 58)),
        (AUX_LAYERS, "[58, 0, 0]", (58, 0, 0)),
        (AUX_LAYERS, "", None),
        (DISABLE_PATCHES, "Aux-Layers, all,", ("aux-layers", "all")),
    ],
)
def test_values(monkeypatch, variable, text, value):
    monkeypatch.setenv(variable.name, text)
    assert variable.value() == value


@pytest.mark.parametrize(
    ("variable", "text", "way_out"),
    [
        (MODE, "yes", "on, report, off"),
        (AUX_LAYERS, "2,-1", "from 0 up"),
        (AUX_LAYERS, "2.5", "from 0 up"),
        (AUX_LAYERS, ",", "from 0 up"),
        (AUX_LAYERS, "1," * 600, "longer than 1000"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_wrong_value_names_the_variable_and_the_way_out(monkeypatch, variable, text, way_out):
    monkeypatch.setenv(variable.name, text)
    with pytest.raises(SettingError, match=f"{variable.name} .*{way_out}"):
        settings.validate()
