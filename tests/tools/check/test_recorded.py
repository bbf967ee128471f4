"""What `check` says of an absent card is what that card's platform says on the simulated platform.

When this fails after an upgrade, record anew: `python -m tests.tools.check.record`.
"""

import random

import pytest

from tests.support.line import by_line
from tests.tools.check import record
from vllm_accel.platforms import catalog

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
# A process knows one architecture, so each line tries another.
ARCH = {
    "rocm": {"0.35": "gfx942", "0.23": "gfx950", "0.18": "gfx1201"},
    "ascend": {"0.35": "A5", "0.23": "310P", "0.18": "A2"},
}
QUESTIONS = 400


def usable(candidates):
    return [(c.name, c.block_sizes) for c in candidates if c.automatic and not c.rejections]


def answer(backends, layer, named):
    candidates = backends.candidates(layer, named)
    by_name = {each.name: (set(each.rejections), each.automatic) for each in candidates}
    return usable(candidates), by_name


def compare(vendor, arch):
    seeded, known, pairs = random.Random(0), record.values(vendor), []
    with record.machine(vendor, configured=True) as here:
        absent = catalog.absent_card(catalog.find(arch)).backends
        platform = record.platform_answers(vendor)
        pairs.append(("the platform", platform, {key: getattr(absent, key) for key in platform}))
        for _ in range(QUESTIONS):
            facts = {name: seeded.choice(known[name]) for name in seeded.sample(sorted(known), 7)}
            layer = here.layer(facts)
            pairs.append((facts, *(answer(b, layer, here.paths) for b in (here.backends, absent))))
    return pairs


@pytest.mark.parametrize("vendor", ARCH)
def test_the_record_agrees_with_the_platform(vendor):
    arch = by_line(ARCH[vendor])
    pairs = record.on_the_simulated_platform(vendor, arch, compare, arch)
    assert pairs[0][1] == pairs[0][2]
    for facts, (usable_there, there), (usable_on_record, on_record) in pairs[1:]:
        assert (usable_on_record, on_record.keys()) == (usable_there, there.keys()), facts
        for name, (reasons, automatic) in there.items():
            # Of several objections to a combination, upstream gives only the first.
            recorded, offered = on_record[name]
            assert reasons <= recorded, (name, facts)
            assert (bool(recorded), offered) == (bool(reasons), automatic), (name, facts)
    assert sum(bool(usable) for _, (usable, _), _ in pairs[1:]) > QUESTIONS / 2
