import functools
from types import ModuleType
from typing import Any

from vllm_accel.findings import Refused
from vllm_accel.patching import Consequence, Edits, Fix, Original, Span, Speculation, probes

ARCHITECTURE = "LongcatFlashNgramForCausalLM"


class LongcatNgramHistory(Fix):
    """Keeps rejected draft tokens out of LongCat-Flash-Lite's n-gram embeddings. vLLM remembers
    the last tokens that the model was given, accepted or not, so speculation changes the output.
    """

    module = "vllm.v1.worker.gpu.model_states"
    upstream = (
        "https://github.com/vllm-project/vllm/blob/v0.35.0/"
        "vllm/model_executor/models/longcat_flash_ngram.py"
    )
    releases = Span(began="0.26")
    without = Consequence.WRONG_OUTPUT

    def needed(self, module: ModuleType) -> bool:
        from vllm.model_executor.models.registry import ModelRegistry

        return ARCHITECTURE in ModelRegistry.models

    def apply(self, module: ModuleType, edits: Edits) -> None:
        if hasattr(module, "resolve_model_state_cls"):
            probes.expect_parameters(module.resolve_model_state_cls, "vllm_config", "model")
            edits.wrap(module, "resolve_model_state_cls", _with_accepted_tokens)
        else:  # In place, because the runner has imported it by name.
            probes.expect_parameters(module.init_model_state, "vllm_config", "model")
            edits.wrap_in_place(probes.defined_in(module, module.init_model_state), _then_recast)

    def required_by(self, speculation: Speculation) -> bool:
        return speculation.target.architecture == ARCHITECTURE


def _then_recast(initialize: Original, vllm_config: Any, model: Any, *rest: Any) -> Any:
    state = initialize(vllm_config, model, *rest)
    state.__class__ = _with_accepted_tokens(lambda *_: type(state), vllm_config, model)
    return state


def _with_accepted_tokens(resolve: Original, vllm_config: Any, model: Any) -> Any:
    state = resolve(vllm_config, model)
    if vllm_config.speculative_config is None or type(model).__name__ != ARCHITECTURE:
        return state
    if not {"token_context", "ctx_len", "eos_id"} <= probes.names_used(state.__init__):
        raise Refused(
            f"{ARCHITECTURE} keeps its n-grams in an unknown way in this release. "
            "Serve it without speculation, or on vLLM 0.35.0."
        )
    prepare = functools.partialmethod(_from_accepted_tokens, state.prepare_inputs)
    return type(state.__name__, (state,), {"prepare_inputs": prepare})


def _from_accepted_tokens(state: Any, prepare: Original, input_batch: Any, req_states: Any) -> Any:
    import torch

    slots = input_batch.idx_mapping[: input_batch.num_reqs].long()
    back = torch.arange(-state.ctx_len, 0, device=slots.device)
    positions = req_states.num_computed_tokens.gpu[slots, None] + back
    tokens = req_states.all_token_ids.gpu[slots[:, None], positions.clamp(min=0)]
    # As upstream marks them: a negative token ends an n-gram.
    tokens = torch.where(tokens == state.eos_id, -tokens, tokens)
    state.token_context[slots] = tokens.masked_fill(positions < 0, -1)
    return prepare(state, input_batch, req_states)
