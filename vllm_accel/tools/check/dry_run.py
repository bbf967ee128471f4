"""Runs start-up's own code in a process that will never serve, for this card or an absent one."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from traceback import walk_tb
from typing import TYPE_CHECKING
from unittest import mock

from vllm_accel import guard, releases
from vllm_accel.causes import one_line
from vllm_accel.compat.configs import Model
from vllm_accel.compat.version import vllm_version
from vllm_accel.findings import Finding, note, refusal
from vllm_accel.patching import Edits
from vllm_accel.plan import hooks, policy
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms.base import PLANNER
from vllm_accel.platforms.recorded import RecordedBackends

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, ModelConfig, ParallelConfig, VllmConfig

LONGEST_CAUSE = 600


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    config: "VllmConfig | None" = None
    error: Finding | None = None
    """Why vLLM built no config."""


def start(arguments: Namespace, absent: Card | None) -> Outcome:
    """Build the engine's config, and return the plan that start-up makes of it."""
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    with (
        policy.dry_running(absent) as run,
        _in_place_of_this_machine(absent) as quantizations,
        _connectors_stood_in_for(absent) as missing,
    ):
        try:
            given = AsyncEngineArgs.from_cli_args(copy.deepcopy(arguments))
            given.speculative_config = given.speculative_config or None
            if absent and given.distributed_executor_backend in (None, "ray"):
                given.distributed_executor_backend = "mp"  # so that vLLM counts no devices
            if absent and given.quantization in _vendors_own_methods(absent):
                given.quantization = None
            config = given.create_engine_config(UsageContext.OPENAI_API_SERVER, arguments.headless)
        except Exception as error:  # vLLM's validators raise many kinds.
            return Outcome(_with_faults(run.plan), error=_explained(error, absent is not None))
    target = Model.from_config(config.model_config)
    lacking = _lacking(quantizations, absent, target) if absent else ()
    return Outcome(_with_faults(run.plan).finding(*missing, *lacking), config)


def _with_faults(plan: Plan) -> Plan:
    """Add our own faults. A server would go on past them, but the command is then unchecked."""
    faults = (refusal("plugin-fault", guard.explanation(part)) for part in guard.failures)
    return plan.finding(*faults)


@contextmanager
def _in_place_of_this_machine(absent: Card | None) -> Iterator[list[str]]:
    """Answer for the absent card. Yield the quantisation methods that vLLM asks about."""
    from vllm.config import model, parallel
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    edits, quantizations = Edits(), list[str]()
    # vLLM starts a process to look at each model class, to keep its own clear of the device.
    edits.replace(registry, "_run_in_subprocess", lambda inspect: inspect())
    if absent:
        abilities = {n: lambda can=can: can for n, can in _record(absent).abilities.items()}
        # Only for these two modules: others would import the card's kernels.
        platform = _Answering(current_platform, is_cuda_alike=abilities.pop("is_cuda_alike"))
        for module in (model, parallel):
            edits.replace(module, "current_platform", platform)
        memory_gib = absent.sizes_batches_by_memory and absent.device.memory_gib
        plan = partial(hooks.adjust_config, card=absent)
        answers = {
            "get_device_total_memory": lambda *_: (memory_gib or 0) << 30,
            "apply_config_platform_defaults": lambda _: None,
            "verify_quantization": quantizations.append,
            "check_and_update_config": guard.wrap(PLANNER, plan, lambda _: None),
        }
        for name, answer in (abilities | answers).items():
            edits.put(vars(current_platform), name, answer)
        if absent.pipelines_drafts():
            edits.wrap(model.ModelConfig, "verify_with_parallel_config", _a_draft_on_one_stage)
    edits.commit()
    try:
        yield quantizations
    finally:
        edits.undo()


@contextmanager
def _connectors_stood_in_for(absent: Card | None) -> Iterator[list[Finding]]:
    """Let a KV connector pass that only the card's machine can import. Yield a note for each."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory as Factory
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

    original, notes = Factory.get_connector_class, list[Finding]()

    def connector_class(config: "KVTransferConfig") -> type:
        try:
            known = config.kv_connector_module_path or config.kv_connector in Factory._registry
            if not known and absent and absent.device.vendor == "ascend":
                raise ModuleNotFoundError(name="vllm_ascend")  # It registers connectors of its own.
            return original(config)
        except ModuleNotFoundError as error:
            notes.append(_explained(error, card_is_absent=True))
            return type("StandIn", (KVConnectorBase_V1, SupportsHMA), {})

    with mock.patch.object(Factory, "get_connector_class", connector_class if absent else original):
        yield notes


def _explained(error: Exception, card_is_absent: bool) -> Finding:
    """Tell an import that this machine lacks, and a fault of ours, from a refusal of vLLM's."""
    cause = one_line(error)[:LONGEST_CAUSE]
    *_, (frame, _) = walk_tb(error.__traceback__)
    if isinstance(error, ModuleNotFoundError):
        lacking = f"This machine lacks the Python module {error.name}, which this command needs."
        if card_is_absent:
            return note("import-missing", f"{lacking} Make sure that the server's machine has it.")
        return refusal("import-missing", f"{lacking} Install it.")
    if frame.f_globals["__name__"].startswith("vllm_accel.") and not isinstance(error, ValueError):
        fault = f"vllm-accel has failed, and vLLM has refused nothing: {cause}. Please report this."
        return refusal("plugin-fault", fault)
    return refusal("vllm-refuses", f"vLLM refuses this: {cause}")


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


def _lacking(methods: list[str], card: Card, target: Model) -> Iterator[Finding]:
    if releases.line_of(vllm_version()) is None:
        return  # The record is of another release, whose list may differ.
    known = _record(card).quantization
    for method in methods:
        if method not in known and not card.dequantises(target, method):
            yield refusal(
                "quantization-unsupported",
                f"With vLLM {vllm_version()}, {card.device.name} has no {method} quantisation. "
                f"Use a checkpoint that is not quantised, or is in one of: {', '.join(known)}.",
            )


def _vendors_own_methods(card: Card) -> set[str]:
    """List the quantisation methods that only the vendor's package registers."""
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    return set(_record(card).quantization) - set(QUANTIZATION_METHODS)


def _record(card: Card) -> RecordedBackends:
    assert isinstance(card.backends, RecordedBackends)
    return card.backends
