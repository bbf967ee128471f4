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
    concurrencies=CONCURRENCIES,
    input_len=2048,
    answer_len=128,
)
AUTO, METHOD = replace(SPACE, auto=True), "eagle3 with draft"


def tried(backend, length=0, draft_backend=None, **options):
    return Setting(backend, length, draft_backend, METHOD if length else "", **options)


def card(rate=0.7, per_token=0.0, draft_costs=None):
    """A step costs 1, or 0.8 on FAST; and 0.1 for each draft pass; and some for each token."""

    def run(setting, *_):
        def seconds(concurrency):
            length = setting.timed_length
            drafting = length * (draft_costs or {}).get(setting.draft_backend, 0.1)
            fixed = 0.8 if setting.backend == "FAST" else 1
            return fixed + drafting + per_token * concurrency * (length + 1)

        accepted = sum(rate**place for place in range(setting.timed_length + 1))
        steps = {each: seconds(each) for each in CONCURRENCIES}
        return Measurement(None, False, 1.0, steps, accepted, RIGHT, LOGPROBS)

    return run


def swept(run, candidates=SPACE, unless=None, started=None):
    """`unless` gives, for some settings, what to change in their outcomes."""

    def changed(place, setting, usual):
        if started is not None:
            started.append(setting)
        parts = [replace(run(s), **((unless and unless(s)) or {})) for s in setting.parts]
        return parts[:1] if parts[0].failure else parts

    rows = sweep.sweep(candidates if type(candidates) is dict else {METHOD: candidates}, changed)
    return {row.setting: row for row in rows}, ranking.best(rows)


def test_every_backend_is_timed_at_every_length():
    rows, best = swept(card())
    assert {tried(name, length) for name in BACKENDS for length in (0, *LENGTHS)} < set(rows)
    assert best.setting == tried("FAST", 3)
    assert best.tokens_per_second[8] == pytest.approx(8 * 2.533 / 1.1)
    assert best.speed_up[8] == pytest.approx(2.533 * 0.8 / 1.1)
    assert best.break_even[8] == pytest.approx(1.1 / 0.8)


def test_do_not_speculate_is_an_answer():
    rows, best = swept(card(rate=0.05))
    assert (best.setting, best.score) == (tried("FAST"), 1)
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
    assert best.setting == tried("FAST", 3, "OTHER")
    assert SPACE.variables(best.setting) == {
        "VLLM_ACCEL_ATTENTION_BACKEND": "FAST",
        "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND": "OTHER",
    }
    stored = sweep.winners(SPACE, list(rows.values()))
    assert [each.draft_backend for each in stored] == [None, "OTHER", None]


def test_auto_takes_the_best_length_at_each_load():
    rows, best = swept(card(per_token=0.06), AUTO)
    assert best.setting == tried("FAST", 5, auto=True)
    assert best.schedule == ((1, 1, 3), (2, 8, 1), (9, 64, 0))
    assert best.speed_up == {
        1: rows[tried("FAST", 3)].speed_up[1],
        8: pytest.approx(1.17, abs=0.01),
        64: pytest.approx(1),
    }
    longest = rows[tried("FAST", 5)]
    assert best.acceptance_length == longest.acceptance_length
    assert best.break_even == longest.break_even
    assert AUTO.variables(best.setting)["VLLM_ACCEL_DRAFT_LENGTH"] == "auto"
    assert AUTO.speculative_config(best.setting)["num_speculative_tokens"] == 5


def test_auto_is_recommended_even_where_one_length_suits_every_load():
    assert swept(card(), AUTO)[1].setting == tried("FAST", 5, auto=True)


def test_one_engine_for_a_backend_stores_what_an_engine_for_each_length_does():
    rows, _ = swept(card(per_token=0.002), AUTO, started=(started := []))
    first_of_each = [s for s in started if s.draft_length and not s.draft_backend]
    assert first_of_each == [tried(name, 5, auto=True) for name in BACKENDS]
    stored = sweep.winners(AUTO, list(rows.values()))
    fixed = sweep.winners(SPACE, list(swept(card(per_token=0.002))[0].values()))
    assert [winner for winner in stored if winner.draft_length != 2] == list(fixed)


def test_a_quick_spell_of_the_machine_cannot_make_a_length_cheaper_than_the_engines_own_zero():
    def quick(setting):
        steps = card()(setting).step_seconds
        return setting.method and {"step_seconds": {n: 0.92 * steps[n] for n in steps}}

    rows, _ = swept(card(), AUTO, quick)
    assert rows[tried("FAST", 3)].break_even[8] == pytest.approx(1.1 / 0.8)


def test_a_length_that_auto_does_not_use_gets_an_engine_of_its_own():
    space = replace(AUTO, contenders={n: {"FAST": []} for n in (0, 1, 4, 5)})
    assert list(sweep.planned({METHOD: space})) == [
        *(tried("FAST"), tried("FAST", 5, auto=True), tried("FAST", 4))
    ]
    assert space.variables(tried("FAST", 4)) == {"VLLM_ACCEL_DRAFT_LENGTH": "fixed"}


def test_a_wrong_answer_at_one_length_rules_auto_out():
    rows, best = swept(card(), AUTO, lambda setting: setting == tried("FAST", 2) and ONE_WRONG)
    assert rows[tried("FAST", 5, auto=True)].wrong
    assert best.setting == tried("DEFAULT", 5, auto=True)


@pytest.mark.parametrize(("gain", "pays"), [(1.08, True), (1.01, False)])
def test_the_switches_for_sampled_traffic_are_recommended_if_they_pay(gain, pays):
    def gains(setting):
        length = card()(setting).acceptance_length
        return setting.sampled and setting.timed_length and {"acceptance_length": length * gain}

    switches = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}
    space = replace(AUTO, sampling=switches)
    rows, best = swept(card(), space, gains)
    assert tried("FAST", 5, auto=True, sampled=True) in rows
    assert (space.speculative_config(best.setting).items() >= switches.items()) == pays


def test_a_crash_costs_one_trial():
    crashed = tried("FAST", 3)
    rows, best = swept(card(), unless=lambda setting: setting == crashed and {"failure": "crash"})
    assert [row.setting for row in rows.values() if row.dropped] == [crashed]
    assert best.setting == tried("FAST", 5)


def test_a_hopeless_backend_gets_one_trial():
    hopeless = {"failure": "slow", "hopeless": True}
    rows, _ = swept(card(), unless=lambda setting: setting.backend == "OTHER" and hopeless)
    assert [each for each in rows if "OTHER" in each.backends] == [tried("OTHER")]


WRONG = {"answers": [[1, 9, 9]] * 10, "logprobs": [[{1: 0}, {9: 0}, {9: 0}]] * 10}


@pytest.mark.parametrize("wrong", ["FAST", "DEFAULT"])
def test_a_wrong_backend_is_dropped_even_if_it_is_the_default(wrong):
    rows, best = swept(card(), unless=lambda setting: setting.backend == wrong and WRONG)
    assert {row.setting: row.dropped for row in rows.values() if row.dropped} == {
        tried(wrong): "its output is wrong for 10 of 10 prompts"
    }
    assert best.setting.backend != wrong


def test_a_backend_that_verifies_wrongly_once_never_speculates():
    rows, best = swept(card(), unless=lambda setting: setting == tried("FAST", 5) and WRONG)
    assert [each.draft_length for each, row in rows.items() if row.dropped] == [0, *LENGTHS]
    assert best.setting.backend == "DEFAULT"


ONE_WRONG = {"answers": [[1, 8, 3], *RIGHT[1:]]}
WITH_OPTIONS = replace(SPACE, may_look_up=True, windows=(256,), sampling={"a": "b"})


@pytest.mark.parametrize(
    "is_culprit",
    [
        lambda setting: setting == tried("FAST", 1),
        lambda setting: setting.sampled,
        lambda setting: setting.lookup,
        lambda setting: setting.window,
    ],
    ids=["another length", "sampled drafts", "lookup", "a window"],
)
def test_one_wrong_answer_in_any_trial_keeps_a_backend_from_winning(is_culprit):
    def change(setting):
        wrong = setting.backend == "FAST" and is_culprit(setting)
        return wrong and ONE_WRONG

    rows = list(swept(card(per_token=0.06), WITH_OPTIONS, change)[0].values())
    assert [row.setting for row in rows if row.setting.backend == "FAST" and not row.wrong] == []
    assert ranking.best(rows).setting.backend == "DEFAULT"
    assert {winner.backend for winner in sweep.winners(WITH_OPTIONS, rows)} == {"DEFAULT"}


def test_a_wrong_draft_backend_is_dropped_alone():
    rows, best = swept(
        card(draft_costs={"OTHER": 0.05}), unless=lambda s: s.draft_backend == "OTHER" and ONE_WRONG
    )
    assert [setting for setting, row in rows.items() if row.dropped] == [tried("FAST", 3, "OTHER")]
    assert best.setting == tried("FAST", 3)


@pytest.mark.parametrize(("wrong", "winner"), [(["FAST"], "DEFAULT"), (BACKENDS, "FAST")])
def test_a_backend_that_alone_is_wrong_with_one_method_wins_with_no_other(wrong, winner):
    def faulty(setting):
        return setting.method == "mtp" and setting.backend in wrong and ONE_WRONG

    assert swept(card(), {METHOD: SPACE, "mtp": SPACE}, faulty)[1].setting == tried(winner, 3)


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
    rows, _ = swept(card(), unless=lambda setting: setting == tried("OTHER", 5) and small)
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
        return {"acceptance_length": usual * gain}

    candidates = replace(SPACE, may_look_up=True, windows=(256,))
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
