"""Runs start-up's own code in a process that will never serve, for this card or an absent one."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from vllm_accel import releases
from vllm_accel.causes import one_line
from vllm_accel.compat.configs import Model
from vllm_accel.compat.version import vllm_version
from vllm_accel.findings import Finding, refusal
from vllm_accel.patching import Edits
from vllm_accel.plan import hooks, policy
from vllm_accel.plan.card import Card
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms.recorded import RecordedBackends

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, VllmConfig

LONGEST_CAUSE = 600


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    config: "VllmConfig | None" = None
    error: Finding | None = None
    """vLLM's own refusal, if it built no config."""


def start(arguments: Namespace, absent: Card | None) -> Outcome:
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    with policy.dry_running(absent) as run, _in_place_of_this_machine(absent) as asked:
        try:
            given = AsyncEngineArgs.from_cli_args(copy.deepcopy(arguments))
            given.speculative_config = given.speculative_config or None
            if absent and given.distributed_executor_backend in (None, "ray"):
                given.distributed_executor_backend = "mp"  # so that vLLM counts no devices
            if absent and given.quantization in _vendors_own_methods(absent):
                given.quantization = None
            config = given.create_engine_config(UsageContext.OPENAI_API_SERVER, arguments.headless)
        except Exception as error:  # vLLM's validators raise many kinds.
            cause = f"vLLM refuses this: {one_line(error)[:LONGEST_CAUSE]}"
            return Outcome(run.plan, error=refusal("vllm-refuses", cause))
    lacking = _lacking(asked, absent, Model.from_config(config.model_config)) if absent else ()
    return Outcome(run.plan.finding(*lacking), config)


@contextmanager
def _in_place_of_this_machine(absent: Card | None) -> Iterator[list[str]]:
    """Gives the quantisation methods that vLLM asks the absent card's platform about."""
    from vllm.config import model, parallel
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    edits, asked = Edits(), list[str]()
    # vLLM starts a process to look at each model class, to keep its own clear of the device.
    edits.replace(registry, "_run_in_subprocess", lambda inspect: inspect())
    if absent:
        abilities = {n: lambda can=can: can for n, can in _record(absent).abilities.items()}
        # Only for these two modules: others would import the card's kernels.
        platform = _Answering(current_platform, is_cuda_alike=abilities.pop("is_cuda_alike"))
        for module in (model, parallel):
            edits.replace(module, "current_platform", platform)
        memory_gib = absent.sizes_batches_by_memory and absent.device.memory_gib
        answers = {
            "get_device_total_memory": lambda *_: (memory_gib or 0) << 30,
            "apply_config_platform_defaults": hooks.before_defaults,
            "verify_quantization": asked.append,
            "check_and_update_config": partial(_without_the_vendor, absent),
        }
        for name, answer in (abilities | answers).items():
            edits.put(vars(current_platform), name, answer)
        if absent.pipelines_drafts():
            edits.wrap(model.ModelConfig, "verify_with_parallel_config", _a_draft_on_one_stage)
    edits.commit()
    try:
        yield asked
    finally:
        edits.undo()


def _without_the_vendor(absent: Card, config: "VllmConfig") -> None:
    hooks.graphs_sized(config)
    hooks.engine_configured(config, absent)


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
    """Only the vendor's package registers these."""
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    return set(_record(card).quantization) - set(QUANTIZATION_METHODS)


def _record(card: Card) -> RecordedBackends:
    assert isinstance(card.backends, RecordedBackends)
    return card.backends
