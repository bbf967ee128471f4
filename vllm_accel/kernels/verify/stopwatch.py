"""Times GPU work as an engine runs it: replayed from a graph, with nothing of it in the caches."""

import timeit
from collections.abc import Callable
from statistics import median

import torch

# Four times the 256 MB cache behind an MI300X's L2.
_SWEEP_BYTES = 2**30
_FEWEST_REPLAYS, _MOST_REPLAYS = 5, 50
_SECONDS_OF_REPLAYS = 0.02


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._sweep = torch.randn(_SWEEP_BYTES // 4, device=device)

    def capture(self, run: Callable[[], object]) -> Callable[[], object]:
        """A function that replays what `run` launches."""
        run()  # Compiling and loading cannot be captured.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return graph.replay

    def seconds(self, run: Callable[[], object]) -> float:
        """The median time on the device."""
        estimate = min(self._times(run, 2))  # The first replay also uploads the graph.
        replays = round(_SECONDS_OF_REPLAYS / estimate)
        return median(self._times(run, min(max(replays, _FEWEST_REPLAYS), _MOST_REPLAYS)))

    def copy_bandwidth(self) -> float:
        """Bytes read and written in a second by a large copy."""
        target = torch.empty_like(self._sweep)
        return 2 * target.nbytes / self.seconds(lambda: target.copy_(self._sweep))

    def _times(self, run: Callable[[], object], count: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            # A read, because a write would leave dirty lines for the kernel to flush. It also
            # keeps the card busy while the host queues the rest, which hides the host's delay.
            self._sweep.sum()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in events]


class WallClock:
    """For Triton's interpreter, whose times say nothing of a card."""

    def capture(self, run: Callable[[], object]) -> Callable[[], object]:
        return run

    def seconds(self, run: Callable[[], object]) -> float:
        return timeit.timeit(run, number=1)


def for_device(device: torch.device, interpreting: bool) -> Stopwatch | WallClock:
    return WallClock() if interpreting else Stopwatch(device)
