from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_accel.patching import Edits, Patch, probes
from vllm_accel.releases import LINES


class DraftReader(Patch):
    """Reads an Eagle3 draft before vLLM does. It refuses one that cannot serve the target, and
    gives vLLM a config that has every setting in the place where it looks, and agrees with the
    tensors. No file changes.

    vLLM derives much from the config as it parses it, so ours takes the place of the file's text.
    """

    module = "vllm.engine.arg_utils"
    touches = ("EngineArgs.create_speculative_config", "PretrainedConfig._dict_from_json_file")
    tested_on = LINES
    upstream = "https://github.com/vllm-project/vllm/pull/54598"
    observes = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        from transformers import PretrainedConfig

        probes.expect_parameters(module.EngineArgs.create_speculative_config, "target_model_config")
        edits.wrap(module.EngineArgs, "create_speculative_config", _with_the_draft_read)
        edits.wrap(PretrainedConfig, "_dict_from_json_file", _or_the_translation)


def _with_the_draft_read(
    create: Callable[..., Any], engine_args: Any, *args: Any, **kw: Any
) -> Any:
    if not engine_args.speculative_config and not getattr(engine_args, "spec_model", None):
        return create(engine_args, *args, **kw)
    from vllm_accel.spec_decode.draft import start_up

    return start_up.create_speculative_config(create, engine_args, *args, **kw)


def _or_the_translation(parse: Callable[..., Any], cls: type, json_file: Any) -> Any:
    from vllm_accel.spec_decode.draft import start_up

    return start_up.dict_from_json_file(parse, cls, json_file)
