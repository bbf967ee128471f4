"""Plants faults in the plugin's own code. Call these in an `isolated` process."""

import logging
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

from vllm_accel import guard

# The host platform stands in for a vendor here, so there is no stock vLLM to fall back on.
THE_VENDOR = "vllm_accel.platforms.host"


@contextmanager
def guard_warnings():
    """Collect what the guard warns of, as in a process in which nothing has failed yet."""
    messages = []

    def warn(text, *args):
        messages.append(text % args)

    guard.failures.clear()
    with mock.patch.object(logging.getLogger("vllm.vllm_accel.guard"), "warning", warn):
        yield messages


def break_entry_points(is_broken):
    """Make the chosen entry points raise, and return the set that collects each one called.

    Call it before the plugin loads.
    """
    wrap, called = guard.wrap, set()

    def wrap_broken(part, wrapper, original):
        function = getattr(wrapper, "func", wrapper)
        name = f"{part}: {getattr(function, '__name__', type(function).__name__)}"

        def entry(*args, **kwargs):
            called.add(name)
            if is_broken(name):
                raise RuntimeError("planted")
            return wrapper(*args, **kwargs)

        return wrap(part, entry, original)

    guard.wrap = wrap_broken
    return called


@contextmanager
def hiding(field=None):
    """Hide one field of vLLM's, such as `CacheConfig.block_size`, from the plugin's code alone.

    Yields the set that collects every field that the plugin reads.
    """
    from vllm import EngineArgs, config
    from vllm.config.model_arch import ModelArchitectureConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

    read = set()

    def watched(owner):
        usual = owner.__getattribute__

        def get(instance, name):
            reader, caller = (sys._getframe(n).f_globals.get("__name__", "") for n in (2, 3))
            ours = reader.startswith("vllm_accel.") and not reader.startswith(THE_VENDOR)
            if ours and caller != "tests.simulated.cases":  # It fetches the plan for a test.
                if f"{owner.__name__}.{name}" == field:
                    raise AttributeError(name, name=name)
                value = usual(instance, name)
                read.add(f"{owner.__name__}.{name}")
                return value
            return usual(instance, name)

        return mock.patch.object(owner, "__getattribute__", get)

    configs = [value for name, value in vars(config).items() if name.endswith("Config")]
    owners = {*configs, EngineArgs, ModelArchitectureConfig, AttentionSelectorConfig}
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(watched(owner))
        yield read
