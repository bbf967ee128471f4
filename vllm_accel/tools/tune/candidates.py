"""Builds the engine's config, and reads from it what there is to time. Loads no weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_accel import methods, settings
from vllm_accel.causes import one_line
from vllm_accel.compat.attention import Kind, Role
from vllm_accel.compat.configs import Fields, Model, Setup
from vllm_accel.findings import Refused
from vllm_accel.kernels.verify.tiles import LONGEST_UNSPLIT
from vllm_accel.plan import backends, layers, planner, tuned
from vllm_accel.plan.card import Card
from vllm_accel.platforms import own_backends
from vllm_accel.platforms.catalog import current_card
from vllm_accel.selection import ranking
from vllm_accel.selection.options import Candidate, Options
from vllm_accel.tools import engines
from vllm_accel.tools import speculative as configs
from vllm_accel.tools.serve_command import UsageError, from_config_file
from vllm_accel.tools.tune.records import Candidates, Heads, Task, Unfit, label_of

if TYPE_CHECKING:
    from vllm import EngineArgs

# The concurrencies, the context that is timed, and the length of an answer.
ON_A_CARD = (1, 4, 16, 64), 2048, 128
ON_THE_HOST = (1, 4, 16), 128, 64
LENGTHS = (1, 2, 3, 5)
LOOKUP_SIZES = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}


def list_candidates(task: Task) -> list[Candidates | Unfit]:
    """For each method. One that cannot be configured is an error only if it stands alone."""
    wanted, found = _methods(task), list[Candidates | Unfit]()
    for speculative, lengths in wanted:
        try:
            found.append(_candidates(task, speculative, task.draft_lengths or lengths))
        except UsageError:
            raise
        except Exception as error:  # vLLM's validators raise many kinds.
            if len(wanted) == 1:
                raise
            found.append(Unfit(label_of(speculative), one_line(error)))
    return found


def _methods(task: Task) -> list[tuple[Fields, tuple[int, ...]]]:
    """Each speculative config to time, with its usual draft lengths.

    A method that the user names stands alone, and so does one draft for a target without a head.
    """
    arguments = engines.arguments(task.target, task.flags)
    given = arguments.speculative_config or {}
    named, drafts = methods.named(given.get("method")), task.drafts
    if not drafts and named not in methods.NGRAMS and isinstance(given.get("model"), str):
        drafts = (given["model"],)
    if drafts and (len(drafts) > 1 or named not in (*methods.TRAINED, methods.DRAFT_MODEL)):
        given.pop("method", None)  # Each checkpoint tells its own.
    found = [_of_a_draft(arguments, draft) for draft in drafts]
    others = task.methods
    if others is None and "method" in given:
        others = () if drafts else (given["method"],)
    elif others is None:
        depth = Model.from_config(arguments.create_model_config()).depth
        head = (methods.MTP.name,) if configs.has_mtp_head(arguments, depth) else ()
        others = (*head, methods.NGRAM.name) if head or len(drafts) != 1 else ()
    for method in map(methods.named, others):
        usual = LOOKUP_SIZES if method is methods.NGRAM else {}
        usual = {} if given.keys() & LOOKUP_SIZES.keys() else usual
        found.append((engines.speculative(arguments, None, method) | usual, LENGTHS))
    if not found:
        raise UsageError("There is nothing to time. Name a draft with --draft.")
    return found


def _of_a_draft(arguments: "EngineArgs", draft: str) -> tuple[Fields, tuple[int, ...]]:
    told, length = configs.completed(arguments, draft)
    method = methods.named(told["method"])
    # One pass drafts a whole block, so only verifying makes a shorter one cheaper.
    of_a_block = tuple(sorted({min(each, length) for each in (3, 7, length)}))
    lengths = of_a_block if method in methods.BLOCK else LENGTHS
    return engines.speculative(arguments, draft, method), lengths


def _candidates(task: Task, speculative: Fields, draft_lengths: tuple[int, ...]) -> Candidates:
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform

    arguments = engines.arguments(task.target, task.flags)
    arguments.speculative_config = speculative | {"num_speculative_tokens": draft_lengths[0]}
    config = engines.config(arguments)

    on_the_host = current_platform.device_type == "cpu"
    concurrencies, input_len, answer_len = ON_THE_HOST if on_the_host else ON_A_CARD
    most, room = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
    if max(task.concurrencies or [1]) > most:
        raise UsageError(
            f"The engine runs at most {most} requests at once. "
            "Lower --concurrency, or raise --max-num-seqs."
        )
    answer_len = min(answer_len, room // 2)
    if (task.input_len or 0) > room - answer_len:
        raise UsageError(
            f"With {answer_len} tokens for an answer, the model has room for {room - answer_len}. "
            "Lower --input-len, or raise --max-model-len."
        )
    setup, card, lengths = Setup.from_config(config), current_card(), (0, *draft_lengths)
    with set_current_vllm_config(config):
        found = {each: contenders(setup, card, each) for each in lengths}
    windowless = settings.DRAFT_WINDOW.text() or planner.why_no_window(setup, card)
    names = (name for each in found.values() for b, drafts in each.items() for name in (b, *drafts))
    ours = any(name in own_backends.TRITON for name in names)
    return Candidates(
        key=tuned.key(setup, card),
        folder=str(tuned.folder().absolute()),
        contenders=found,
        speculative=speculative,
        takes_schedule=hasattr(config.speculative_config, engines.SCHEDULE_KEY),
        max_num_seqs=most,
        concurrencies=task.concurrencies or tuple(sorted({min(n, most) for n in concurrencies})),
        input_len=task.input_len or min(input_len, room // 2),
        answer_len=answer_len,
        may_look_up=not (settings.DRAFT_LOOKUP.text() or planner.why_no_lookup(setup)),
        windows=() if windowless else planner.SUGGESTED_WINDOWS,
        from_file=tuple(from_config_file(task.flags)),
        heads=tuple(dict.fromkeys(heads_of(setup))) if ours and not on_the_host else (),
    )


def heads_of(setup: Setup) -> Iterator[Heads]:
    """Those that our kernels may serve."""
    draft = setup.speculation.draft if setup.speculation else None
    models: dict[Role, Model | None] = {"target": setup.target, "draft": draft}
    for role, model in models.items():
        layer = layers.predicted(setup, role)
        if model is None or layer.kind is Kind.SPARSE or not layer.head_size:
            continue
        on_a_rank = model.heads_on_a_rank(setup.parallel)
        sizes = on_a_rank.queries, on_a_rank.kv, layer.head_size, 0
        if layer.kind is not Kind.DENSE:
            rope = model.text_fields.get("qk_rope_head_dim") or 0
            sizes = sizes[0] * setup.parallel.decode_context, 1, layer.head_size - rope, rope
        short = isinstance(model.window, int) and model.window <= LONGEST_UNSPLIT
        for window in {0, model.window or 0} if short else {0}:
            yield Heads(*sizes, window, setup.target.dtype, layer.fp8_cache)


def contenders(setup: Setup, card: Card, draft_length: int) -> dict[str | None, list[str]]:
    """Each backend of the target, with the draft's that fit beside it. Raises Refused.

    The first of each is what would be chosen without a measurement.
    """
    from vllm_accel.plan import policy, reading

    assert setup.speculation is not None
    speculation = replace(setup.speculation, tokens=draft_length) if draft_length else None
    setup = replace(setup, speculation=speculation)
    typical = layers.predicted(setup, "target")
    if card.backends is None or not policy.applies() or card.left_to_upstream(typical, setup):
        return {None: []}
    facts = reading.with_offers(reading.basic_facts(setup, card), also=card.timed_though_unlisted)
    target, draft = (backends.options(offer, facts, None) for offer in facts.offers.values())
    if not methods.used_by(speculation).has_draft:
        return {each.name: [] for each in _worth_timing(target)}
    drafts = _worth_timing(draft)
    drafts = [each for each in drafts if each.automatic] or drafts
    return {
        each.name: [other.name for other in _worth_timing(ranking.beside(draft, [each]))]
        for each in _worth_timing(ranking.beside(target, drafts))
    }


def _worth_timing(options: Options) -> list[Candidate]:
    if found := ranking.contenders(options):
        return found
    raise Refused(ranking.choose(options).findings[0].message)
