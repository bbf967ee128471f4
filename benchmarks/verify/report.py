"""Sets measured times against the targets, and draws them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.verify.cases import Case
from benchmarks.verify.contenders import OURS, ROCM_ATTN
from vllm_accel.kernels.verify.problems import Shape

_LARGE_CACHE_BYTES = 256e6


@dataclass
class Result:
    case: Case
    seconds: dict[str, float] = field(default_factory=dict)  # only of those that were right
    faults: dict[str, str] = field(default_factory=dict)
    spread: float | None = None  # between our time before the peers' and after

    def against_rocm_attn(self) -> float | None:
        return self._speed_up([ROCM_ATTN])

    def against_best_peer(self) -> float | None:
        return self._speed_up([name for name in self.seconds if name != OURS])

    def _speed_up(self, peers: list[str]) -> float | None:
        times = [self.seconds[name] for name in peers if name in self.seconds]
        return min(times) / self.seconds[OURS] if times and OURS in self.seconds else None


def summary(results: list[Result], copy_bandwidth: float) -> list[str]:
    """The lines of a Markdown table. A verify case is one with more than one query token."""
    ours = {result.case: result.seconds[OURS] for result in results if OURS in result.seconds}
    verify = [result for result in results if result.case.tokens > 1 and result.case in ours]
    rocm = [ratio for result in verify if (ratio := result.against_rocm_attn())]

    def best(chosen: Callable[[Shape], object]) -> list[float]:
        return [r for each in verify if chosen(each.case.shape) and (r := each.against_best_peer())]

    def shares(mla: bool) -> list[float]:
        large = (each.case for each in verify if each.case.live_bytes >= _LARGE_CACHE_BYTES)
        return [c.live_bytes / ours[c] / copy_bandwidth for c in large if bool(c.shape.rope) == mla]

    whole = best(lambda shape: not (shape.rope or shape.window))
    dense, mla = best(lambda shape: not shape.rope), best(lambda shape: shape.rope)
    spreads = [result.spread for result in results if result.spread is not None]
    return [
        "| Measure | Cases | Measured | Target | |",
        "|---|--:|--:|--:|---|",
        _row("Dense against ROCM_ATTN's kernel, geometric mean", rocm, geometric_mean, 16),
        _row(
            "Dense with no window against vLLM's best, geometric mean", whole, geometric_mean, 1.5
        ),
        _row("Dense against vLLM's best, worst case", dense, min, 0.95),
        _row("Dense share of copy bandwidth, geometric mean", shares(False), geometric_mean, 0.9),
        _row("Dense share of copy bandwidth, worst case", shares(False), min, 0.8),
        _row("MLA against vLLM's best, geometric mean", mla, geometric_mean, 1.5),
        _row("MLA against vLLM's best, worst case", mla, min, 0.95),
        _row("MLA share of copy bandwidth, geometric mean", shares(True), geometric_mean, 0.6),
        _row("Noise: ours timed twice, median ratio", spreads, median),
    ]


def _row(
    measure: str,
    values: list[float],
    statistic: Callable[[list[float]], float],
    least: float | None = None,
) -> str:
    target = f">= {least}" if least else ""
    if not values:
        return f"| {measure} | 0 | | {target} | not measured |"
    value = statistic(values)
    met = value >= least if least else None
    verdict = {True: "met", False: "MISSED", None: ""}[met]
    return f"| {measure} | {len(values)} | {value:.2f} | {target} | {verdict} |"


def plot(results: list[Result], title: str, path: Path) -> None:
    """A panel for each model: our speed-up on each verify case, by the size of its cache."""
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(result.case.model for result in results))
    columns = min(len(models), 4)
    rows = -(-len(models) // columns)
    figure = Figure(figsize=(4 * columns + 1, 3 * rows + 1), layout="constrained")
    series = {
        "against ROCM_ATTN's kernel": ("C1", "s", Result.against_rocm_attn),
        "against vLLM's best Triton kernel": ("C0", "o", Result.against_best_peer),
    }
    for index, model in enumerate(models):
        axes = figure.add_subplot(rows, columns, index + 1)
        cases = [result for result in results if result.case.model == model]
        axes.axhline(1, color="grey", linewidth=1)
        for label, (colour, marker, speed_up) in series.items():
            timed = [result for result in cases if result.case.tokens > 1 and speed_up(result)]
            megabytes = [result.case.live_bytes / 1e6 for result in timed]
            ratios = [speed_up(result) or 0 for result in timed]
            axes.plot(megabytes, ratios, marker, color=colour, markersize=4, label=label)
            if timed:
                axes.set(xscale="log", yscale="log")
        axes.set(title=model, xlabel="live cache, MB", ylabel="peer's time / ours")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center")
    figure.suptitle(title)
    figure.savefig(path)
