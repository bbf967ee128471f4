"""What there is to check on this machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from vllm_accel import settings
from vllm_accel.causes import first_line
from vllm_accel.findings import Refused
from vllm_accel.plan import tuned
from vllm_accel.platforms import own_backends
from vllm_accel.platforms.catalog import current_card
from vllm_accel.tools import engines
from vllm_accel.tools.selftest.checkpoints import DRAFT_TOKENS
from vllm_accel.tools.tune.candidates import contenders

if TYPE_CHECKING:
    from vllm import EngineArgs

SMALL = (
    *("--max-model-len=256", "--max-num-seqs=4", "--max-num-batched-tokens=96"),
    *(f"--kv-cache-memory-bytes={32 << 20}", "--gpu-memory-utilization=0.5"),
    "--no-enable-prefix-caching",
)
ON_EACH_BACKEND = ("eagle3", "mtp")
OTHER_METHODS = ("dflash", "dspark", "eagle", "draft_model", "ngram", "suffix")
IN_TRAFFIC = ("eagle3", "mtp", "dflash")
_FULL_GRAPHS = ("-cc.cudagraph_mode=FULL_DECODE_ONLY",)
# For each: how many cards it takes, and its flags.
LAYOUTS = {
    "full graphs": (1, _FULL_GRAPHS),
    "piecewise graphs": (1, ("-cc.cudagraph_mode=PIECEWISE",)),
    "TP=2": (2, (*_FULL_GRAPHS, "--tensor-parallel-size=2")),
    "DP=2": (2, (*_FULL_GRAPHS, "--enable-expert-parallel")),
}
KERNELS = ("dense", "window", "non-causal", "MLA")


@dataclass(frozen=True)
class Case:
    """An engine, or with `kernel` one of our kernels alone. `skipped` says why it cannot run."""

    name: str
    method: str | None = None
    eager: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    kernel: str | None = None
    skipped: str | None = None
    target: str = "dense"
    flags: tuple[str, ...] = ()
    in_traffic: bool = False
    data_parallel: int = 1

    @property
    def baseline(self) -> "Case | None":
        """The eager engine on one card whose draft must accept as much as this one's."""
        if not self.in_traffic:
            twin = replace(self, name=self.name.replace(", graphs", ", eager"), eager=True)
            return twin if twin.name != self.name else None
        window = {k: v for k, v in self.variables.items() if k == settings.DRAFT_WINDOW.name}
        name = f"{self.method} on {self.target} in traffic, baseline"
        return Case(name, self.method, True, window, target=self.target, in_traffic=True)

    def arguments(self, root: Path, flags: Sequence[str]) -> "EngineArgs":
        words = [*SMALL, *self.flags, *["--enforce-eager"] * self.eager, *flags]
        arguments = engines.arguments(str(root / self.target), words)
        arguments.data_parallel_size = self.data_parallel
        arguments.skip_tokenizer_init, arguments.speculative_config = True, None
        if self.method:
            draft = str(root / self.method) if (root / self.method).exists() else None
            config = engines.speculative(arguments, draft, self.method)
            arguments.speculative_config = config | {"num_speculative_tokens": DRAFT_TOKENS}
        return arguments


def survey(root: Path, flags: Sequence[str], eager: bool) -> tuple[dict[str, str], list[Case]]:
    """Describe this machine, and list its cases. It loads vLLM."""
    import torch
    from vllm.platforms import current_platform

    cases = [Case("plain decoding", eager=eager)]
    for method in (*ON_EACH_BACKEND, *OTHER_METHODS):
        case = Case(method, method, eager, target="mla" if method == "mtp" else "dense")
        cases += _variants(case, root, flags)
    refused = {case.method: case.skipped for case in cases}
    on_host = current_platform.device_type == "cpu"
    for case in in_traffic(1 if on_host else torch.accelerator.device_count()):
        if not ((eager or on_host) and "piecewise" in case.name):
            name = case.name.replace("full graphs", "eager") if eager else case.name
            skipped = refused[case.method] or case.skipped
            cases.append(replace(case, name=name, eager=eager, skipped=skipped))
    why = "Ascend keeps the vendor's operator" if current_platform.device_type == "npu" else None
    interpreted = {"TRITON_INTERPRET": "1"} if on_host else {}
    return {"Device": current_card().device.name, **tuned.versions()}, [
        *cases,
        *(Case(f"kernel: {k}", variables=interpreted, kernel=k, skipped=why) for k in KERNELS),
        Case("kernel: lookup", kernel="lookup"),
    ]


def in_traffic(cards: int) -> Iterator[Case]:
    """List the engines that run as in production, with lookup, and a window if the draft may."""
    features = {settings.DRAFT_LOOKUP.name: "on", settings.DRAFT_WINDOW.name: "32"}
    for method, (layout, (needed, flags)) in product(IN_TRAFFIC, LAYOUTS.items()):
        why = None if cards >= needed else f"it needs {needed} cards"
        targets = ["mla"] if method == "mtp" else ["dense"]
        if layout == "DP=2":
            targets = ["moe", "mla-moe"] if method == "mtp" else ["moe"]
        for target in targets:
            name = f"{method} on {target} in traffic, {layout}"
            case = Case(name, method, variables=features, skipped=why, target=target, flags=flags)
            yield replace(case, in_traffic=True, data_parallel=2 if layout == "DP=2" else 1)


def _variants(case: Case, root: Path, flags: Sequence[str]) -> Iterator[Case]:
    """Give the case as this machine can run it, on each backend that may be chosen for it."""
    from vllm.config.speculative import SpeculativeMethod

    arguments, backends = case.arguments(root, flags), {}
    try:
        if case.method not in get_args(SpeculativeMethod):
            raise NotImplementedError("this release of vLLM does not have the method")
        config = engines.config(arguments)
        backends = contenders(config, DRAFT_TOKENS) if case.method in ON_EACH_BACKEND else {}
    except (Refused, ImportError, NotImplementedError) as error:
        case = replace(case, skipped=first_line(error))
    except Exception:  # Not a refusal, so the case's own row shall show it.
        pass
    if not backends:
        yield case
    for place, (backend, drafts) in enumerate(backends.items()):
        variables = {}
        if backend and place:  # The first is the default.
            variables[settings.ATTENTION_BACKEND.name] = backend
            if backend in drafts:
                variables[settings.DRAFT_ATTENTION_BACKEND.name] = backend
        interpreted = current_card().device.vendor == "host" and backend in own_backends.TRITON
        for mode in ("eager",) if case.eager or interpreted else ("eager", "graphs"):
            name = f"{case.name} on {backend or 'the default backend'}, {mode}"
            yield replace(case, name=name, eager=mode == "eager", variables=variables)
