"""How a trial turns timed steps into one figure for each concurrency."""

from itertools import cycle

from vllm_accel.tools.tune import trial


def test_a_wandering_speed_gets_more_rounds_than_a_steady_one(monkeypatch):
    speeds = {1: cycle([1.0]), 2: cycle([1.0, 3.0]), 3: cycle([None])}  # 3 do not fit the cache
    rounds = []

    def steps(engine, prompts, most, temperatures):
        rounds.append(len(prompts))
        seconds = next(speeds[len(prompts)])
        return [seconds, seconds, 50 * seconds] if seconds else []

    monkeypatch.setattr(trial, "steps", steps)
    monkeypatch.setattr(trial.engines, "ranks", lambda engine: 1)
    [found] = trial._rounds(None, [[0]] * 3, [1, 2, 3], [], [None])
    assert {n: set(medians) for n, medians in found.items()} == {1: {1}, 2: {1, 3}}
    assert [rounds.count(n) for n in speeds] == [trial.FEWEST_ROUNDS, trial.MOST_ROUNDS, 1]
