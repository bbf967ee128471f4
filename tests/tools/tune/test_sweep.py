"""Which trials run, and what is made of them, on a model of a card."""

from dataclasses import replace

import pytest

from vllm_accel.plan.tuned_results import Key
from vllm_accel.tools.tune import agreement, ranking, sweep
from vllm_accel.tools.tune.records import Measurement, SearchSpace, Setting

CONCURRENCIES, LENGTHS, BACKENDS = (1, 8, 64), (1, 3, 5), ("DEFAULT", "FAST", "OTHER")
RIGHT = [[1, 2, 3]] * 10
LOGPROBS = [[{1: 0}, {2: -1, 7: -1.4, 8: -2, 9: -3.5}, {3: 0}]] * 10
SPACE = SearchSpace(
    key=Key({}, {}),
    folder="",
    contenders={length: dict.fromkeys(BACKENDS, BACKENDS) for length in (0, *LENGTHS)},
    speculative={"method": "eagle3", "model": "draft"},
    takes_schedule=True,
    max_num_seqs=256,
    concurrencies=CONCURRENCIES,
    input_len=2048,
    answer_len=128,
)


def card(rate=0.7, per_token=0.0, draft_costs=None):
    """A step costs 1, or 0.8 on FAST; and 0.1 for each draft pass; and some for each token."""

    def run(setting, *_):
        def seconds(concurrency):
            length = setting.length_at(concurrency)
            drafting = length * (draft_costs or {}).get(setting.draft_backend, 0.1)
            fixed = 0.8 if setting.backend == "FAST" else 1
            return fixed + drafting + per_token * concurrency * (length + 1)

        accepted = sum(rate**place for place in range(setting.draft_length + 1))
        steps = {each: seconds(each) for each in CONCURRENCIES}
        return Measurement(None, False, 1.0, steps, accepted, RIGHT, LOGPROBS)

    return run


def swept(run, candidates=SPACE, unless=None):
    """`unless` gives, for some settings, what to change in their outcomes."""

    def changed(setting, *_):
        return replace(run(setting), **((unless and unless(setting)) or {}))

    rows = sweep.sweep(candidates, changed)
    return {row.setting: row for row in rows}, ranking.best(rows)


def test_every_backend_is_timed_at_every_length():
    rows, best = swept(card())
    assert {Setting(name, length) for name in BACKENDS for length in (0, *LENGTHS)} < set(rows)
    assert best.setting == Setting("FAST", 3)
    assert best.tokens_per_second[8] == pytest.approx(8 * 2.533 / 1.1)
    assert best.speed_up[8] == pytest.approx(2.533 * 0.8 / 1.1)
    assert best.break_even[8] == pytest.approx(1.1 / 0.8)


def test_do_not_speculate_is_an_answer():
    rows, best = swept(card(rate=0.05))
    assert (best.setting, best.score) == (Setting("FAST"), 1)
    assert SPACE.speculative_config(best.setting) is None
    assert len(sweep.winners(SPACE, list(rows.values()))) == len(LENGTHS)


def test_a_gain_within_the_noise_keeps_the_plainer_setting():
    def a_little_faster(setting):
        if setting.backend == "FAST":
            steps = card()(replace(setting, backend="DEFAULT"), None).step_seconds
            return {"step_seconds": {n: 0.99 * seconds for n, seconds in steps.items()}}
        return None

    assert swept(card(), unless=a_little_faster)[1].setting.backend == "DEFAULT"


def test_the_draft_gets_its_own_best_backend():
    rows, best = swept(card(draft_costs={"OTHER": 0.05}))
    assert best.setting == Setting("FAST", 3, "OTHER")
    assert SPACE.variables(best.setting) == {
        "VLLM_ACCEL_ATTENTION_BACKEND": "FAST",
        "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND": "OTHER",
    }
    stored = sweep.winners(SPACE, list(rows.values()))
    assert [each.draft_backend for each in stored] == [None, "OTHER", None]


def test_a_table_of_lengths_wins_where_speculation_pays_only_at_low_load():
    _, best = swept(card(per_token=0.06))
    assert best.setting == Setting("FAST", 3, None, ((1, 2, 3), (3, 22, 1), (23, 256, 0)))
    assert best.speed_up[64] == pytest.approx(1)
    table = SPACE.speculative_config(best.setting)["num_speculative_tokens_per_batch_size"]
    assert table == [(1, 2, 3), (3, 22, 1), (23, 256, 0)]


def test_a_table_has_to_measure_faster():
    slow = {"step_seconds": dict.fromkeys(CONCURRENCIES, 9.0)}
    rows, best = swept(card(per_token=0.06), unless=lambda setting: setting.schedule and slow)
    assert any(setting.schedule for setting in rows)
    assert not best.setting.schedule


def test_a_release_without_tables_gets_none():
    rows, _ = swept(card(per_token=0.06), replace(SPACE, takes_schedule=False))
    assert not any(setting.schedule for setting in rows)


def test_a_crash_costs_one_trial():
    crashed = Setting("FAST", 3)
    rows, best = swept(card(), unless=lambda setting: setting == crashed and {"failure": "crash"})
    assert [row.setting for row in rows.values() if row.dropped] == [crashed]
    assert best.setting == Setting("FAST", 5)


def test_a_hopeless_backend_gets_one_trial():
    hopeless = {"failure": "slow", "hopeless": True}
    rows, _ = swept(card(), unless=lambda setting: setting.backend == "OTHER" and hopeless)
    assert [each for each in rows if "OTHER" in each.backends] == [Setting("OTHER")]


WRONG = {"answers": [[1, 9, 9]] * 10, "logprobs": [[{1: 0}, {9: 0}, {9: 0}]] * 10}


@pytest.mark.parametrize("wrong", ["FAST", "DEFAULT"])
def test_a_wrong_backend_is_dropped_even_if_it_is_the_default(wrong):
    rows, best = swept(card(), unless=lambda setting: setting.backend == wrong and WRONG)
    assert {row.setting: row.dropped for row in rows.values() if row.dropped} == {
        Setting(wrong): "its output is wrong for 10 of 10 prompts"
    }
    assert best.setting.backend != wrong


def test_a_backend_that_verifies_wrongly_once_never_speculates():
    rows, best = swept(card(), unless=lambda setting: setting == Setting("FAST", 5) and WRONG)
    assert [each.draft_length for each, row in rows.items() if row.dropped] == list(LENGTHS)
    assert best.setting.backend == "DEFAULT"


ONE_WRONG = {"answers": [[1, 8, 3], *RIGHT[1:]]}
WITH_OPTIONS = replace(SPACE, may_look_up=True, windows=(256,))


@pytest.mark.parametrize(
    "is_culprit",
    [
        lambda setting: setting == Setting("FAST", 1),
        lambda setting: setting.schedule,
        lambda setting: setting.lookup,
        lambda setting: setting.window,
    ],
    ids=["another length", "a table", "lookup", "a window"],
)
def test_one_wrong_answer_in_any_trial_keeps_a_backend_from_winning(is_culprit):
    def change(setting):
        wrong = setting.backend == "FAST" and is_culprit(setting)
        return {"longest_text": 1000} | (ONE_WRONG if wrong else {})

    rows = list(swept(card(per_token=0.06), WITH_OPTIONS, change)[0].values())
    ranking.drop_faulty_backends([rows])
    assert [row.setting for row in rows if row.setting.backend == "FAST" and not row.wrong] == []
    assert ranking.best(rows).setting.backend == "DEFAULT"
    assert {winner.backend for winner in sweep.winners(WITH_OPTIONS, rows)} == {"DEFAULT"}


def test_a_wrong_draft_backend_is_dropped_alone():
    rows, best = swept(
        card(draft_costs={"OTHER": 0.05}), unless=lambda s: s.draft_backend == "OTHER" and ONE_WRONG
    )
    assert [setting for setting, row in rows.items() if row.dropped] == [
        Setting("FAST", 3, "OTHER")
    ]
    assert best.setting == Setting("FAST", 3)


@pytest.mark.parametrize(("wrong", "winner"), [(["FAST"], "DEFAULT"), (BACKENDS, "FAST")])
def test_a_backend_that_alone_is_wrong_with_one_method_wins_with_no_other(wrong, winner):
    faulty = swept(card(), unless=lambda s: s.draft_length and s.backend in wrong and ONE_WRONG)
    methods = [list(rows.values()) for rows, _ in (swept(card()), faulty)]
    ranking.drop_faulty_backends(methods)
    assert ranking.best(methods[0]).setting == Setting(winner, 3)


def test_a_winner_in_the_noise_is_stored_if_it_keeps_a_server_off_a_wrong_default():
    rough = {"step_errors": dict.fromkeys(CONCURRENCIES, 0.3)}
    assert sweep.winners(SPACE, list(swept(card(), unless=lambda _: rough)[0].values())) == ()
    rows, _ = swept(card(), unless=lambda setting: WRONG if setting.backend == "DEFAULT" else rough)
    assert [winner.backend for winner in sweep.winners(SPACE, list(rows.values()))] == ["FAST"] * 3


@pytest.mark.parametrize(
    ("answer", "count", "coarse", "wrong"),
    [
        ([1, 7, 8], 20, False, 0),
        ([1, 8, 3], 1, False, 1),
        ([1, 5, 3], 1, False, 1),
        ([1, 2], 1, False, 1),
        ([1, 8, 3], 20, True, 0),
        ([1, 9, 3], 1, True, 1),
    ],
)
def test_only_rounding_is_not_a_wrong_answer(answer, count, coarse, wrong):
    reference = Measurement(answers=RIGHT * 2, logprobs=LOGPROBS * 2, coarse=coarse)
    trial = Measurement(answers=[answer] * count + reference.answers[count:])
    assert agreement.wrong_answers(trial, reference) == wrong


def test_a_target_that_never_runs_ends_the_race():
    rows, best = swept(card(), unless=lambda _: {"failure": "out of memory"})
    assert (len(rows), best) == (len(BACKENDS), None)


def test_a_concurrency_that_does_not_fit_is_left_out_for_all():
    small = {"step_seconds": {1: 1.0, 8: 1.0}}
    rows, _ = swept(card(), unless=lambda setting: setting == Setting("OTHER", 5) and small)
    assert {tuple(row.speed_up) for row in rows.values()} == {(1, 8)}


def test_a_backend_with_no_rival_is_neither_named_nor_stored():
    candidates = replace(SPACE, contenders={0: {"FAST": []}, 3: {"FAST": ["FAST"]}})
    rows, best = swept(card(), candidates)
    assert candidates.variables(best.setting) == {}
    assert sweep.winners(candidates, list(rows.values()))[0].backend is None


def test_lookup_and_windows_are_tried_beside_the_winner_and_are_not_stored():
    def gains(setting):
        usual = card()(setting).acceptance_length
        gain = (1 + 0.1 * setting.draft_length * setting.lookup) * (1.2 if setting.window else 1)
        return {"acceptance_length": usual * gain, "longest_text": 1000}

    candidates = replace(SPACE, may_look_up=True, windows=(256, 2048))
    rows, best = swept(card(), candidates, gains)
    assert [each.drafting for each in rows if each.lookup or each.window] == [
        *("3, window 256", "3, lookup, window 256", "5, lookup, window 256")
    ]
    assert candidates.variables(best.setting) == {
        "VLLM_ACCEL_ATTENTION_BACKEND": "FAST",
        "VLLM_ACCEL_DRAFT_LOOKUP": "on",
        "VLLM_ACCEL_DRAFT_WINDOW": "256",
    }
    without = sweep.winners(SPACE, list(swept(card())[0].values()))
    assert sweep.winners(candidates, list(rows.values())) == without
