"""What there is to check on this machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from vllm_accel import methods, settings
from vllm_accel.causes import first_line
from vllm_accel.methods import Method
from vllm_accel.tools import engines, serve_command
from vllm_accel.tools.selftest.checkpoints import DRAFT_TOKENS

if TYPE_CHECKING:
    from vllm import EngineArgs

WINDOW = 32
SMALL = (
    *("--max-model-len=256", "--max-num-seqs=4", "--max-num-batched-tokens=96"),
    *(f"--kv-cache-memory-bytes={32 << 20}", "--gpu-memory-utilization=0.5"),
    *("--skip-tokenizer-init", "--no-enable-prefix-caching"),
)
OTHER_METHODS = (
    *(methods.DFLASH, methods.DSPARK, methods.EAGLE),
    *(methods.DRAFT_MODEL, methods.NGRAM, methods.SUFFIX),
)
KERNELS = ("dense", "window", "non-causal", "MLA")


@dataclass(frozen=True)
class Case:
    """An engine, or with `kernel` one of our kernels alone."""

    name: str
    target: str = "dense"
    method: Method | None = None
    eager: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    kernel: str | None = None
    skipped: str | None = None
    """Why this machine cannot run it."""

    def arguments(self, root: Path, flags: Sequence[str]) -> "EngineArgs":
        from vllm import EngineArgs

        words = [*SMALL, *["--enforce-eager"] * self.eager, *flags]
        found = EngineArgs.from_cli_args(serve_command.parse(str(root / self.target), words))
        found.disable_log_stats, found.speculative_config = True, None
        if method := self.method:
            config = {"method": method.name, "num_speculative_tokens": DRAFT_TOKENS}
            if method in (*methods.TRAINED, methods.DRAFT_MODEL):
                config["model"] = str(root / method.name)
            sizes = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
            found.speculative_config = config | (sizes if method is methods.NGRAM else {})
        return found


@dataclass(frozen=True)
class Machine:
    device: str
    versions: dict[str, str]
    cases: list[Case]


def survey(root: Path, flags: Sequence[str], eager: bool) -> Machine:
    """In a process of its own, since it loads vLLM."""
    from vllm.platforms import current_platform

    from vllm_accel.plan import tuned
    from vllm_accel.platforms.catalog import current_card

    found = [Case("plain decoding")]
    for target, method in (("dense", methods.EAGLE3), ("mla", methods.MTP)):
        found += _on_each_backend(Case(method.name, target, method), root, flags, eager)
    found += [_if_offered(Case(each.name, method=each), root, flags) for each in OTHER_METHODS]
    options = {"lookup": (settings.DRAFT_LOOKUP, "on"), "window": (settings.DRAFT_WINDOW, WINDOW)}
    for name, (variable, value) in options.items():
        steered = {variable.name: str(value)}
        found.append(Case(f"eagle3 with {name}", method=methods.EAGLE3, variables=steered))
    why = "Ascend keeps the vendor's operator" if current_platform.device_type == "npu" else None
    interpreted = {"TRITON_INTERPRET": "1"} if current_platform.device_type == "cpu" else {}
    found += [Case(f"kernel: {k}", variables=interpreted, kernel=k, skipped=why) for k in KERNELS]
    found.append(Case("kernel: lookup", kernel="lookup"))
    cases = [replace(each, eager=each.eager or eager) for each in found]
    return Machine(current_card().device.name, tuned.versions(), cases)


def _on_each_backend(case: Case, root: Path, flags: Sequence[str], eager: bool) -> Iterator[Case]:
    """Those that the rules or `tune` may choose."""
    from vllm.config import set_current_vllm_config

    from vllm_accel.compat.configs import Setup
    from vllm_accel.findings import Refused
    from vllm_accel.platforms import own_backends
    from vllm_accel.platforms.catalog import current_card
    from vllm_accel.tools.tune.candidates import contenders

    try:
        config = engines.config(case.arguments(root, flags))
        with set_current_vllm_config(config):
            found = contenders(Setup.from_config(config), current_card(), DRAFT_TOKENS)
    except Refused as error:
        yield replace(case, skipped=first_line(error))
        return
    for place, (backend, drafts) in enumerate(found.items()):
        variables = {}
        if backend and place:  # The first is the rules' own choice.
            variables[settings.ATTENTION_BACKEND.name] = backend
            if backend in drafts:
                variables[settings.DRAFT_ATTENTION_BACKEND.name] = backend
        interpreted = current_card().device.vendor == "host" and backend in own_backends.TRITON
        for mode in ("eager",) if eager or interpreted else ("eager", "graphs"):
            name = f"{case.name} on {backend or 'the default backend'}, {mode}"
            yield replace(case, name=name, eager=mode == "eager", variables=variables)


def _if_offered(case: Case, root: Path, flags: Sequence[str]) -> Case:
    from vllm.config.speculative import SpeculativeMethod

    from vllm_accel.findings import Refused

    if case.method and case.method.name not in get_args(SpeculativeMethod):
        return replace(case, skipped="this vLLM does not have it")
    try:
        engines.config(case.arguments(root, flags))
    except (Refused, ImportError, NotImplementedError) as error:
        return replace(case, skipped=first_line(error))
    except Exception:  # Not a refusal, so its own row shall show it.
        return case
    return case
