"""Replays the controller against modelled step times. It is a simulation, and needs no card.

    python -m benchmarks.length.replay

Each run starts with a controller that knows nothing, so its learning is counted. The best schedule
is a table of lengths by batch size that was found by trying them all.
"""

import argparse
from itertools import product

from benchmarks.length.modelled import CARDS, TARGETS, serve
from vllm_accel.plan.lengths import candidates
from vllm_accel.runtime.length.controller import Controller

LOADS = (1, 4, 16, 64, 128, 256, 512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=8000, help="of a client, at each load")
    parser.add_argument("--ceiling", type=int, default=5)
    parser.add_argument("--rate", type=float, default=0.7, help="of acceptance")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    lengths, tokens = candidates(arguments.ceiling), arguments.tokens
    traffic = arguments.rate, arguments.seed
    print("auto against the best schedule, in a simulation. The best length is in brackets.")
    print(f"{'Requests':<26}{''.join(f'{load:>11}' for load in LOADS)}{'swinging':>11}")
    for (card, cards), (name, target) in product(CARDS.items(), TARGETS.items()):
        row, table = f"{card}, {name}".ljust(26), {}
        for load in LOADS:
            phases = [(load, tokens)]
            fixed = {
                k: serve(cards, target, phases, {load: k}.__getitem__, *traffic) for k in lengths
            }
            best = table[load] = max(fixed, key=fixed.__getitem__)
            auto = serve(cards, target, phases, Controller(lengths), *traffic)
            row += f"{auto / fixed[best]:>7.3f} ({best})"
        phases = [(load, tokens // 10) for load in (*LOADS, *reversed(LOADS))]
        auto = serve(cards, target, phases, Controller(lengths), *traffic)
        print(f"{row}{auto / serve(cards, target, phases, table.__getitem__, *traffic):>11.3f}")


if __name__ == "__main__":
    main()
