"""How a config carries the draft lengths that an engine may choose among.

They stand in vLLM's table of lengths by batch size, so that all of upstream's code knows that the
length varies. The first row gives every batch the ceiling, which is what is left if the plugin
fails. The other rows are for batches that no server has.
"""

from collections.abc import Sequence
from typing import Any

from vllm_accel.compat.version import Span

# The pinned lines before 0.35 have graphs for one length only. Releases in between are untried.
RELEASES = Span(began="0.35")
TABLE = "num_speculative_tokens_per_batch_size"
_NO_BATCH = 1_000_000

Table = Sequence[Sequence[int]]


def table_for(lengths: Sequence[int]) -> list[tuple[int, int, int]]:
    rows = [(_NO_BATCH + length, _NO_BATCH + length, length) for length in lengths]
    return [(1, _NO_BATCH - 1, max(lengths)), *rows]


def in_table(table: Table | None) -> tuple[int, ...]:
    """Return the lengths in a table of ours, and none for a user's."""
    lengths = tuple(row[-1] for row in (table or ())[1:])
    return lengths if lengths and list(map(tuple, table or ())) == table_for(lengths) else ()


def in_config(config: Any) -> tuple[int, ...]:
    return in_table(getattr(config.speculative_config, TABLE, None))
