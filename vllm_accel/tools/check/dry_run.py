"""Builds vLLM's own engine config, in a process that will never serve."""

import copy
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm_accel import settings
from vllm_accel.patching import Edits
from vllm_accel.platforms.catalog import Device

LONGEST_CAUSE = 600


@contextmanager
def variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values.keys() & os.environ.keys()}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def stage(absent: Device | None) -> Iterator[None]:
    """Our own refusals only log in here, so that each can be asked for apart from the others."""
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    edits = Edits()
    # vLLM starts a process to look at each model class, to keep its own clear of the device.
    edits.replace(registry, "_run_in_subprocess", lambda inspect: inspect())
    if absent:  # This machine's limits are not that card's.
        hooks = ("apply_config_platform_defaults", "check_and_update_config", "verify_quantization")
        for hook in hooks:
            edits.replace(current_platform, hook, lambda _: None)
        edits.replace(current_platform, "support_hybrid_kv_cache", lambda: True)
    edits.commit()
    try:
        with variables({settings.MODE.name: "report"}):
            yield
    finally:
        edits.undo()


def engine_args(arguments: Namespace, absent: Device | None) -> Any:
    """New ones each time, because vLLM changes them as it builds."""
    from vllm import AsyncEngineArgs

    found = AsyncEngineArgs.from_cli_args(copy.deepcopy(arguments))
    found.speculative_config = found.speculative_config or None
    if absent:
        if found.distributed_executor_backend in (None, "ray"):
            found.distributed_executor_backend = "mp"  # so that vLLM counts no devices
        if absent.vendor == "ascend" and found.quantization == "ascend":
            found.quantization = None  # Only vllm-ascend knows of it.
    return found


def engine_config(arguments: Namespace, absent: Device | None) -> Any:
    from vllm.usage.usage_lib import UsageContext

    found = engine_args(arguments, absent)
    return found.create_engine_config(UsageContext.OPENAI_API_SERVER, arguments.headless)


def refusal(error: Exception) -> str:
    """One of vLLM's errors, on one line."""
    from pydantic import ValidationError

    text = f"{type(error).__name__}: {error}"
    if isinstance(error, ValidationError):
        parts = (
            (*each["loc"], each["msg"].removeprefix("Value error, ")) for each in error.errors()
        )
        text = "; ".join(": ".join(map(str, part)) for part in parts)
    return f"vLLM refuses this: {' '.join(text.split())[:LONGEST_CAUSE]}"
