"""Answers vLLM for what only the server's machine has: its card, its packages, its tokenizer."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from vllm_accel import guard
from vllm_accel.causes import one_line
from vllm_accel.compat.attention import offer_to_flag
from vllm_accel.findings import Finding, note, refusal
from vllm_accel.patching import Edits, Original
from vllm_accel.plan import hooks
from vllm_accel.plan.card import Card
from vllm_accel.platforms.base import PLANNER
from vllm_accel.platforms.recorded import RecordedBackends

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, ModelConfig, ParallelConfig


@dataclass
class Unanswered:
    notes: list[Finding] = field(default_factory=list)
    """On what was let pass."""
    quantizations: list[str] = field(default_factory=list)
    """The methods that vLLM has asked the absent card about."""
    model_class: Exception | None = None
    """Why a model's class could not be imported, which vLLM's own error leaves out."""
    tokenizer: Exception | None = None


@contextmanager
def standing_in(absent: Card | None) -> Iterator[Unanswered]:
    from vllm.model_executor.models import registry
    from vllm.tokenizers import registry as tokenizers

    edits, unanswered = Edits(), Unanswered()
    edits.replace(registry, "_run_in_subprocess", partial(_inspect_here, unanswered))
    edits.wrap(tokenizers, "cached_get_tokenizer", partial(_tokenizer, unanswered))
    if absent:
        _for_the_card(edits, absent, unanswered)
        _for_the_vendors_package(edits, absent, unanswered)
    edits.commit()
    try:
        yield unanswered
    finally:
        edits.undo()
        registry._try_inspect_model_cls.cache_clear()  # It would fail again without its cause.


def record_of(card: Card) -> RecordedBackends:
    assert isinstance(card.backends, RecordedBackends)
    return card.backends


def lacking(module: str | None, card_is_absent: bool) -> Finding:
    lacks = f"This machine lacks the Python module {module}, which this command needs."
    if card_is_absent:
        return note("import-missing", f"{lacks} Make sure that the server's machine has it.")
    return refusal("import-missing", f"{lacks} Install it.")


def _for_the_card(edits: Edits, absent: Card, unanswered: Unanswered) -> None:
    from vllm.config import model, parallel
    from vllm.platforms import current_platform

    abilities = {name: lambda can=can: can for name, can in record_of(absent).abilities.items()}
    # Only for these two modules: others would import the card's kernels.
    platform = _Answering(current_platform, is_cuda_alike=abilities.pop("is_cuda_alike"))
    for module in (model, parallel):
        edits.replace(module, "current_platform", platform)
    memory_gib = absent.sizes_batches_by_memory and absent.device.memory_gib
    plan = partial(hooks.adjust_config, card=absent)
    answers = {
        "get_device_total_memory": lambda *_: (memory_gib or 0) << 30,
        "apply_config_platform_defaults": absent.imitate_graph_settings,
        "verify_quantization": unanswered.quantizations.append,
        "check_and_update_config": guard.wrap(PLANNER, plan, lambda _: None),
    }
    for name, answer in (abilities | answers).items():
        edits.put(vars(current_platform), name, answer)


def _for_the_vendors_package(edits: Edits, absent: Card, unanswered: Unanswered) -> None:
    from vllm.config import ModelConfig, speculative
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.platforms import current_platform

    edits.wrap(KVConnectorFactory, "get_connector_class", partial(_connector, absent, unanswered))
    if absent.device.vendor == "ascend":
        # vllm-ascend has EPLB policies of its own, and installs the suffix method's package.
        if hasattr(speculative, "has_arctic_inference"):
            edits.replace(speculative, "has_arctic_inference", lambda: True)
        edits.put(vars(current_platform), "check_and_update_eplb_config", lambda _: None)
    if absent.pipelines_drafts():
        edits.wrap(ModelConfig, "verify_with_parallel_config", _a_draft_on_one_stage)


def offer_to_flags(absent: Card) -> None:
    """Let vLLM's flags take the backends and types that the vendor's package would register."""
    import torch
    from vllm.config import cache
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE

    record, names = record_of(absent), getattr(cache, "KV_CACHE_DTYPES", [])
    offer_to_flag(record.paths())
    vars(current_platform)["get_moe_backends"] = partial(dict.fromkeys, record.moe_backends)
    for name, dtype in record.cache_dtypes.items():
        names += [name] * (name not in names)
        STR_DTYPE_TO_TORCH_DTYPE.setdefault(name, getattr(torch, dtype))


def _inspect_here(unanswered: Unanswered, inspect: Callable[[], object]) -> object:
    """vLLM starts a process to look at each model class, to keep its own clear of the device."""
    try:
        return inspect()
    except Exception as error:
        unanswered.model_class = error
        raise


def _tokenizer(unanswered: Unanswered, load: Original, *args: object, **kwargs: object) -> object:
    try:
        tokenizer = load(*args, **kwargs)
        if not tokenizer.encode("a", add_special_tokens=False):  # transformers 5, without files
            raise FileNotFoundError("It has no vocabulary.")
    except Exception as error:  # Its files, its package or its mode may be the server's alone.
        unanswered.tokenizer = error
        raise ValueError(one_line(error)) from error  # which vLLM lets pass for a draft
    return tokenizer


def _connector(
    absent: Card,
    unanswered: Unanswered,
    connector_class: Callable[..., type],
    factory: type,
    config: "KVTransferConfig",
) -> type:
    """Let a KV connector pass that only the card's machine can import."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

    try:
        known = config.kv_connector_module_path or config.kv_connector in vars(factory)["_registry"]
        if not known and absent.device.vendor == "ascend":
            raise ModuleNotFoundError(name="vllm_ascend")  # It registers connectors of its own.
        return connector_class(factory, config)
    except ModuleNotFoundError as error:
        unanswered.notes.append(lacking(error.name, card_is_absent=True))
        return type("StandIn", (KVConnectorBase_V1, SupportsHMA), {})


def _a_draft_on_one_stage(
    verify: Callable[..., None], model: "ModelConfig", parallel_config: "ParallelConfig"
) -> None:
    if model.runner == "draft":
        parallel_config = copy.copy(parallel_config)
        parallel_config.pipeline_parallel_size = 1
    verify(model, parallel_config)


class _Answering:
    def __init__(self, platform: object, **answers: object) -> None:
        self._platform = platform
        vars(self).update(answers)

    def __getattr__(self, name: str) -> object:
        return getattr(self._platform, name)
