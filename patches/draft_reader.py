from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.compat.configs import DraftArguments, Speculation
from vllm_accel.patching import Edits, Hook, Original, probes


class DraftReader(Hook):
    """Reads a draft before vLLM does. It refuses one that cannot serve the target, and
    gives vLLM a config that has every setting in the place where it looks, and agrees with the
    tensors. No file changes.

    vLLM derives much from the config as it parses it, so ours takes the place of the file's text.
    """

    module = "vllm.engine.arg_utils"
    upstream = "https://github.com/vllm-project/vllm/pull/54598"

    def apply(self, module: ModuleType, edits: Edits) -> None:
        from transformers import PretrainedConfig

        probes.expect_parameters(module.EngineArgs.create_speculative_config, "target_model_config")
        edits.wrap(module.EngineArgs, "create_speculative_config", _with_the_draft_read)
        edits.wrap(PretrainedConfig, "_dict_from_json_file", _or_the_translation)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation) in methods.TRAINED


def _with_the_draft_read(
    create: Original, engine_args: Any, target_model_config: Any, *args: Any, **kw: Any
) -> Any:
    proceed = partial(create, engine_args, target_model_config, *args, **kw)
    names = [each.name for each in methods.TRAINED]
    if (draft := DraftArguments.from_arguments(engine_args, target_model_config, names)) is None:
        return proceed()
    from vllm_accel.plan import hooks

    return hooks.before_the_draft_is_opened(engine_args, draft, target_model_config, proceed)


def _or_the_translation(parse: Original, cls: type, json_file: Any) -> Any:
    from vllm_accel.methods import translation

    return translation.of(Path(json_file)) or parse(cls, json_file)
