"""Our patches beside the real vllm-ascend's own."""

import importlib
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.patches.configs import STOCK, eagle3, engine_config, patch_states, refusal
from tests.simulated.ascend import on_ascend
from tests.simulated.ascend_worker import start_worker
from tests.support.line import LINE
from tests.support.targets import tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.every_line,
    pytest.mark.skipif(LINE != "0.18", reason="vllm-ascend fixed these in later releases"),
]
RUNNER = "vllm_ascend.worker.model_runner_v1"
DRAFTS_IDS = [1, 3, 6]


def load_ours():
    importlib.import_module("vllm.plugins").load_general_plugins()


def load_theirs():
    from vllm.platforms import current_platform
    from vllm_ascend.utils import adapt_patch

    current_platform.pre_register_and_update()
    adapt_patch()  # as their worker's constructor does


def ids_after_loading(config):
    """What the target captures once vllm-ascend's runner has loaded it, on the CPU."""
    from vllm.config import set_current_vllm_config

    start_worker(config)
    runner_module = importlib.import_module(RUNNER)
    runner_module.DeviceMemoryProfiler = lambda: nullcontext(SimpleNamespace(consumed_memory=0))
    config.load_config.device = "cpu"
    runner = SimpleNamespace(
        vllm_config=config,
        use_aux_hidden_state_outputs=True,
        drafter=SimpleNamespace(load_model=lambda target: None),
        **{name: getattr(config, name) for name in ("model_config", "compilation_config")},
        **dict.fromkeys(["eplb_enable", "dynamic_eplb", "lora_config"]),
    )
    with set_current_vllm_config(config):
        runner_module.NPUModelRunner.load_model(runner)
    return runner.model.model.aux_hidden_state_layers


def configure(target, speculative):
    return engine_config(target, speculative, dtype="bfloat16", enforce_eager=True)


@pytest.mark.parametrize(
    "order",
    [(load_ours, load_theirs), (load_theirs, load_ours)],
    ids=["ours first", "theirs first"],
)
def test_minimax_its_draft_and_the_drafts_ids_in_either_order(tmp_path, order):
    minimax, hunyuan, llama = tiny("minimax-m2"), tiny("hunyuan-moe"), tiny("llama")

    def check():
        from vllm.model_executor.models import interfaces

        for load in order:
            load()
        draft = eagle3(tmp_path, style="minimax")
        config = configure(minimax, draft)
        models = config.speculative_config.draft_model_config, config.model_config
        classes = [each.registry.resolve_model_cls(each.architectures, each)[0] for each in models]
        assert classes[0].__name__ == "Eagle3LlamaForCausalLM"
        assert interfaces.supports_eagle3(classes[1])
        assert refusal(configure, hunyuan, draft) is None  # which their bypass refuses
        assert "is not a valid argument" in refusal(
            configure, minimax, draft | {"tensor_parallel_size": 1}
        )
        ids = ids_after_loading(configure(llama, eagle3(tmp_path / "ids", DRAFTS_IDS)))
        return patch_states(), ids

    states, ids = on_ascend(check)
    assert list(ids) == DRAFTS_IDS
    assert not {"declined", "displaced"} & set(states.values()), states
    assert states["eagle3-allow-list"] == states["minimax-m2-draft"] == "applied"


def test_without_the_patches_the_runner_ignores_the_drafts_ids(tmp_path):
    llama = tiny("llama")

    def check():
        return ids_after_loading(configure(llama, eagle3(tmp_path, DRAFTS_IDS)))

    assert on_ascend(check, env=STOCK) == (2, 4, 5)
