"""What `check` says of an absent card is what that card's platform says on the simulated platform.

When this fails after an upgrade, record anew: `python -m tests.tools.check.record`.
"""

import random

import pytest

from tests.simulated.cases import LINE
from tests.tools.check import record
from vllm_accel.platforms import catalog
from vllm_accel.selection.ranking import SelectionError
from vllm_accel.tools.check.absent_card import AbsentCard

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
# A process knows one architecture, so each line tries another.
ARCH = {
    "rocm": {"0.35": "gfx942", "0.23": "gfx950", "0.18": "gfx1201"},
    "ascend": {"0.35": "A5", "0.23": "310P", "0.18": "A2"},
}
QUESTIONS = 400


def usable(candidates):
    return [(c.name, c.block_sizes) for c in candidates if c.automatic and not c.rejections]


def answer(selector, config, query, named):
    try:
        candidates = selector.candidates(query, named)
        choice = selector.choose(config, query)
    except (SelectionError, ValueError):  # vllm-ascend raises the latter
        return None
    by_name = {each.name: (set(each.rejections), each.automatic) for each in candidates}
    return usable(candidates), by_name, choice.backend, choice.warnings


def compare(vendor, arch):
    seeded, known, pairs = random.Random(0), record.values(vendor), []
    with record.machine(vendor, configured=True) as here:
        absent = AbsentCard(catalog.with_arch(vendor, arch))
        for _ in range(QUESTIONS):
            facts = {name: seeded.choice(known[name]) for name in seeded.sample(sorted(known), 7)}
            query = here.query(facts)
            answers = (
                answer(each, here.config, query, here.paths) for each in (here.selector, absent)
            )
            pairs.append((facts, *answers))
    return pairs


@pytest.mark.parametrize("vendor", ARCH)
def test_the_record_agrees_with_the_platform(vendor):
    arch = ARCH[vendor][LINE]
    pairs = record.on_the_simulated_platform(vendor, arch, compare, arch)
    for facts, on_the_simulated_platform, recorded in pairs:
        assert recorded == on_the_simulated_platform, facts
    assert sum(found is not None for _, found, _ in pairs) > QUESTIONS / 2
