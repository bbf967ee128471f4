from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.compat.configs import Speculation
from vllm_accel.patching import Edits, Hook, Original, probes
from vllm_accel.platforms.catalog import current_card


class DraftReader(Hook):
    """Lets the planner read a draft before vLLM does. One that cannot serve the target is refused.
    vLLM gets a config that agrees with the tensors and has every setting where vLLM looks for it.
    No file changes.

    vLLM derives much from the config as it parses it, so ours takes the place of the file's text.
    """

    module = "vllm.engine.arg_utils"
    upstream = "https://github.com/vllm-project/vllm/pull/54598"

    def apply(self, module: ModuleType, edits: Edits) -> None:
        from transformers import PretrainedConfig

        create = module.EngineArgs.create_speculative_config
        probes.expect_parameters(create, "target_model_config", "target_parallel_config")
        edits.wrap(module.EngineArgs, "create_speculative_config", _with_the_draft_read)
        edits.wrap(PretrainedConfig, "_dict_from_json_file", _or_the_translation)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation) in methods.TRAINED


def _with_the_draft_read(
    create: Original, engine_args: Any, target_model_config: Any, target_parallel_config: Any
) -> Any:
    from vllm_accel.plan import hooks

    return hooks.open_draft(
        create, engine_args, target_model_config, target_parallel_config, current_card()
    )


def _or_the_translation(parse: Original, cls: type, json_file: Any) -> Any:
    from vllm_accel.methods import translation

    return translation.in_place_of(Path(json_file)) or parse(cls, json_file)
