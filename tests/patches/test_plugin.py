import pytest

from tests.patches.configs import patch_states
from tests.support.isolated import IsolatedError, isolated

pytestmark = pytest.mark.slow


def load(claimed_version=None):
    import vllm.plugins

    vllm.__version__ = claimed_version or vllm.__version__
    vllm.plugins.load_general_plugins()
    return patch_states()


def test_off_installs_nothing():
    assert set(isolated(load, env={"VLLM_ACCEL_MODE": " OFF "}).values()) == {"disabled"}


def test_patches_are_disabled_by_name():
    states = isolated(load, env={"VLLM_ACCEL_DISABLE_PATCHES": "Aux-Layers, config_guard"})
    disabled = {name for name, state in states.items() if state == "disabled"}
    assert disabled == {"aux-layers", "config-guard"}


def test_an_unknown_name_stops_start_up():
    with pytest.raises(IsolatedError, match=r"Did you mean aux-layers\?"):
        isolated(load, env={"VLLM_ACCEL_DISABLE_PATCHES": "aux-layer"})


@pytest.mark.parametrize("version", ["0.25.1+empty", "0.1.dev1+g5e40263c3.empty", "0.99.0"])
def test_the_code_decides_and_the_version_string_only_draws_a_line(version, capsys):
    usual = isolated(load)
    capsys.readouterr()
    assert isolated(load, version) == usual
    untested = not version.startswith("0.25")
    assert capsys.readouterr().out.count("vllm-accel is untested on vLLM") == untested
