"""0.18's list of model types, and its missing MiniMax-M2 draft architecture."""

import inspect
import textwrap

import pytest

from tests.patches.configs import STOCK, eagle3, engine_config, patch_states, refusal
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.every_line,
    pytest.mark.skipif(LINE != "0.18", reason="later lines have upstream's fixes"),
]
UPSTREAMS_REFUSAL = "eagle3 is only supported for"


def posing_as(architecture, model_type):
    return {"hf_overrides": {"architectures": [architecture], "model_type": model_type}}


def refusals(tmp_path):
    draft, alias = eagle3(tmp_path / "draft"), eagle3(tmp_path / "alias", style="minimax")
    found = {
        name: refusal(engine_config, tiny(name), draft)
        for name in ("llama", "minimax-m2", "hunyuan-moe")
    }
    for architecture, model_type in [
        ("Phi3ForCausalLM", "phi3"),
        ("GraniteForCausalLM", "granite"),
        ("MiMoForCausalLM", "mimo"),
        ("OuroForCausalLM", "ouro"),
    ]:
        overrides = posing_as(architecture, model_type)
        found[model_type] = refusal(engine_config, tiny("llama"), draft, **overrides)
    return found | {"alias": refusal(engine_config, tiny("llama"), alias)}


def test_stock_refuses_capable_targets_and_the_minimax_draft(tmp_path):
    found = isolated(refusals, tmp_path, env=STOCK)
    assert found.pop("llama") is None
    assert "Eagle3MiniMaxM2ForCausalLM" in found.pop("alias")
    assert all(UPSTREAMS_REFUSAL in each for each in found.values())


def test_exactly_the_targets_that_give_aux_states_pass(tmp_path):
    found = isolated(refusals, tmp_path)
    assert UPSTREAMS_REFUSAL in found.pop("ouro")  # runs its layers several times over
    assert not any(found.values()), found


def test_every_other_check_still_runs_alone_and_nested(tmp_path):
    def check():
        from vllm.config import SpeculativeConfig, VllmConfig

        target, draft = tiny("minimax-m2"), eagle3(tmp_path)
        config = engine_config(target, draft)
        speculative = config.speculative_config
        before_the_list = refusal(engine_config, target, draft | {"tensor_parallel_size": 1})
        speculative.num_speculative_tokens = 0
        nested = refusal(VllmConfig, config.model_config, speculative_config=speculative)
        SpeculativeConfig.verify_equal_vocab_size_if_draft_model = lambda _: 1 / 0
        after_the_list = refusal(engine_config, target, draft)
        return before_the_list, nested, after_the_list, config.model_config.hf_config.model_type

    before_the_list, nested, after_the_list, model_type = isolated(check)
    assert "'tensor_parallel_size' is not a valid argument" in before_the_list
    assert "greater than zero" in nested
    assert "ZeroDivisionError" in after_the_list
    assert model_type == "minimax_m2"


def on_an_edited_vllm(tmp_path, old, new):
    """Edit the validator's source, before the plugin loads."""
    from vllm.config import SpeculativeConfig

    source = textwrap.dedent(inspect.getsource(SpeculativeConfig._verify_args))
    assert old in source
    file = tmp_path / "edited.py"
    file.write_text(source.replace(old, new))
    module = compile(file.read_text(), file, "exec")
    SpeculativeConfig._verify_args.__code__ = next(filter(inspect.iscode, module.co_consts))
    draft = eagle3(tmp_path)
    found = [refusal(engine_config, tiny(name), draft) for name in ("llama", "minimax-m2")]
    return patch_states()["eagle3-allow-list"], *found


@pytest.mark.parametrize(
    ("old", "new"),
    [("is only supported for", "needs one of"), ('"afmoe",', '"afmoe", "gemma4",')],
    ids=["reworded", "longer list"],
)
def test_the_bypass_survives_a_change_of_text(tmp_path, old, new):
    assert isolated(on_an_edited_vllm, tmp_path, old, new) == ("applied", None, None)


def test_a_change_of_logic_stops_only_the_target_that_needs_the_patch(tmp_path, capsys):
    state, llama, minimax = isolated(on_an_edited_vllm, tmp_path, "not any(", "not max(")
    assert (state, llama) == ("declined", None)
    assert UPSTREAMS_REFUSAL in minimax
    assert "may be why: eagle3-allow-list" in capsys.readouterr().out


def test_patches_reach_the_model_inspection_subprocess():
    def inspect_minimax():
        from vllm.model_executor.models.registry import _run_in_subprocess

        def has_interface():
            from vllm.model_executor.models import interfaces, minimax_m2

            return interfaces.supports_eagle3(minimax_m2.MiniMaxM2ForCausalLM)

        return has_interface(), _run_in_subprocess(has_interface)

    # The first process never loads the plugin.
    assert isolated(inspect_minimax) == (False, True)
