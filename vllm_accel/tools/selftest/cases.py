"""What there is to check on this machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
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

    @property
    def target(self) -> str:
        return "mla" if self.method == "mtp" else "dense"

    def arguments(self, root: Path, flags: Sequence[str]) -> "EngineArgs":
        words = [*SMALL, *["--enforce-eager"] * self.eager, *flags]
        arguments = engines.arguments(str(root / self.target), words)
        arguments.skip_tokenizer_init, arguments.speculative_config = True, None
        if self.method:
            draft = str(root / self.method) if (root / self.method).exists() else None
            config = engines.speculative(arguments, draft, self.method)
            arguments.speculative_config = config | {"num_speculative_tokens": DRAFT_TOKENS}
        return arguments


def survey(root: Path, flags: Sequence[str], eager: bool) -> tuple[dict[str, str], list[Case]]:
    """Describe this machine, and list its cases. It loads vLLM."""
    from vllm.platforms import current_platform

    cases = [Case("plain decoding", eager=eager)]
    for method in (*ON_EACH_BACKEND, *OTHER_METHODS):
        cases += _variants(Case(method, method, eager), root, flags)
    why = "Ascend keeps the vendor's operator" if current_platform.device_type == "npu" else None
    interpreted = {"TRITON_INTERPRET": "1"} if current_platform.device_type == "cpu" else {}
    return {"Device": current_card().device.name, **tuned.versions()}, [
        *cases,
        Case("eagle3 with lookup", "eagle3", eager, {settings.DRAFT_LOOKUP.name: "on"}),
        Case("eagle3 with window", "eagle3", eager, {settings.DRAFT_WINDOW.name: "32"}),
        *(Case(f"kernel: {k}", variables=interpreted, kernel=k, skipped=why) for k in KERNELS),
        Case("kernel: lookup", kernel="lookup"),
    ]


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
