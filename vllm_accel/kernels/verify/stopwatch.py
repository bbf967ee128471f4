"""Times GPU work as an engine runs it: replayed from a graph, with nothing of it in the caches."""

import timeit
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from vllm_accel.kernels.interpreter import interpreting

# Four times the 256 MB cache behind an MI300X's L2.
_SWEEP_BYTES = 2**30
_FEWEST_REPLAYS, _MOST_REPLAYS = 5, 50
_SECONDS_OF_REPLAYS = 0.02


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.sweep = torch.randn(_SWEEP_BYTES // 4, device=device)

    def capture(self, run: Callable[[], object]) -> Callable[[], object]:
        """Make a function that replays what `run` launches."""
        run()  # Compiling and loading cannot be captured.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return graph.replay

    def seconds(self, run: Callable[[], object]) -> float:
        """Measure the median time on the device."""
        estimate = min(self._times(run, 2))  # The first replay also uploads the graph.
        replays = round(_SECONDS_OF_REPLAYS / estimate)
        return median(self._times(run, min(max(replays, _FEWEST_REPLAYS), _MOST_REPLAYS)))

    def _times(self, run: Callable[[], object], count: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            # A read, because a write would leave dirty lines for the kernel to flush. It also
            # keeps the card busy while the host queues the rest, which hides the host's delay.
            self.sweep.sum()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in events]


def timer(device: torch.device) -> Callable[[Callable[[], object]], float]:
    """Make a function that times launches. In Triton's interpreter that says nothing of a card."""
    if interpreting():
        return partial(timeit.timeit, number=1)
    watch = Stopwatch(device)
    return lambda run: watch.seconds(watch.capture(run))
