"""Builds the engine's config, and reads from it what there is to time. Loads no weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_accel import methods, settings
from vllm_accel.causes import one_line
from vllm_accel.compat import lengths
from vllm_accel.compat.configs import Fields, Model, Setup
from vllm_accel.findings import Refused
from vllm_accel.plan import backends, layers, planner, sampling, tuned
from vllm_accel.platforms import own_backends
from vllm_accel.platforms.catalog import current_card
from vllm_accel.selection import ranking
from vllm_accel.selection.options import Candidate, Options
from vllm_accel.tools import engines, speculative
from vllm_accel.tools.serve_command import UsageError
from vllm_accel.tools.tune.records import SearchSpace, Task

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The concurrencies, the context that is timed, and the length of an answer.
ON_A_CARD = (1, 4, 16, 64), 2048, 128
ON_THE_HOST = (1, 4, 16), 128, 64
LENGTHS = (1, 2, 3, 5)


def search_spaces(task: Task) -> tuple[dict[str, SearchSpace], dict[str, str]]:
    """Return what to time of each method, and why the others cannot be configured."""
    spaces, unfit = {}, {}
    for config, usual_lengths in _methods(task):
        name = " with ".join(filter(None, (config.get("method"), config.get("model"))))
        try:
            spaces[name] = _search_space(task, config, usual_lengths)
        except UsageError:
            raise
        except Exception as error:  # vLLM's validators raise many kinds.
            unfit[name] = one_line(error)
    if unfit and not spaces:
        raise ValueError(" ".join(f"{name}: {why}" for name, why in unfit.items()))
    if not spaces:
        raise UsageError("There is nothing to time. Name a draft with --draft.")
    return spaces, unfit


def _methods(task: Task) -> Iterator[tuple[Fields, tuple[int, ...]]]:
    """List each speculative config to time, with its usual draft lengths.

    A method that the user names stands alone, and so does one draft for a target without a head.
    """
    arguments = engines.arguments(task.target, task.flags)
    given = arguments.speculative_config or {}
    named, drafts = methods.named(given.get("method")), task.drafts
    if not drafts and named not in methods.NGRAMS and isinstance(given.get("model"), str):
        drafts = (given["model"],)
    if drafts and (len(drafts) > 1 or named not in (*methods.TRAINED, methods.DRAFT_MODEL)):
        given.pop("method", None)  # Each checkpoint tells its own.
    for draft in drafts:
        config, trained = speculative.completed(arguments, draft)
        # One pass drafts a whole block, so only verifying makes a shorter one cheaper.
        of_a_block = tuple(sorted({min(3, trained), min(7, trained), trained}))
        usual = of_a_block if methods.named(config["method"]) in methods.BLOCK else LENGTHS
        yield engines.speculative(arguments, draft, config["method"]), usual
    others = task.methods
    if others is None and "method" in given:
        others = () if drafts else (given["method"],)
    elif others is None:
        depth = Model.from_config(arguments.create_model_config()).depth
        head = (methods.MTP.name,) if speculative.has_mtp_head(arguments, depth) else ()
        others = (*head, methods.NGRAM.name) if head or len(drafts) != 1 else ()
    yield from ((engines.speculative(arguments, None, name), LENGTHS) for name in others)


def _search_space(task: Task, method: Fields, usual_lengths: tuple[int, ...]) -> SearchSpace:
    from vllm.platforms import current_platform

    arguments = engines.arguments(task.target, task.flags)
    longest = max(task.draft_lengths or usual_lengths)
    arguments.speculative_config = method | {"num_speculative_tokens": longest}
    config, card = engines.config(arguments), current_card()
    setup, on_the_host = Setup.from_config(config), current_platform.device_type == "cpu"
    concurrencies, input_len, answer_len = ON_THE_HOST if on_the_host else ON_A_CARD
    most, room = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
    answer_len = min(answer_len, room // 2)
    if max(task.concurrencies or [1]) > most:
        raise UsageError(f"Lower --concurrency to {most}, or raise --max-num-seqs.")
    if (task.input_len or 0) > room - answer_len:
        raise UsageError(f"Lower --input-len to {room - answer_len}, or raise --max-model-len.")
    automatic = lengths.in_config(config)[1:]
    draft_lengths = task.draft_lengths or automatic or usual_lengths
    by_length = {length: contenders(config, length) for length in (0, *draft_lengths)}
    pairs = (pair for targets in by_length.values() for pair in targets.items())
    shapes = []
    if not on_the_host and any(own_backends.TRITON.keys() & {t, *drafts} for t, drafts in pairs):
        from vllm_accel.tools.tune import tiles  # Ascend's Triton cannot import it.

        shapes = list(tiles.shapes_of(setup))
    windowless = settings.DRAFT_WINDOW.text() or planner.why_no_window(setup, card)
    longest_text = 0 if windowless else min(_longest_text(task, config, answer_len), room)
    is_sampled = any(prompt.temperature for prompt in task.prompts)
    return SearchSpace(
        key=tuned.key(setup, card),
        folder=str(tuned.folder().absolute()),
        contenders=by_length,
        speculative=method,
        concurrencies=task.concurrencies or tuple(sorted({min(n, most) for n in concurrencies})),
        input_len=task.input_len or min(input_len, room // 2),
        answer_len=answer_len,
        ranks=config.parallel_config.data_parallel_size,
        auto=bool(automatic),
        sampling=sampling.switches(setup, card) if is_sampled else {},
        may_look_up=not (settings.DRAFT_LOOKUP.text() or planner.why_no_lookup(setup)),
        windows=tuple(size for size in planner.SUGGESTED_WINDOWS if size < longest_text),
        kernel_shapes=tuple(shapes),
    )


def _longest_text(task: Task, config: "VllmConfig", answer_len: int) -> int:
    """Count the tokens that a conversation may reach, since a wider window changes nothing."""
    from vllm.tokenizers import cached_tokenizer_from_config

    encode, longest = cached_tokenizer_from_config(config.model_config).encode, 0
    for prompt in task.prompts:
        later = (text for turn in prompt.later for text in (turn.answer, turn.text))
        said = " ".join(filter(None, [prompt.system, prompt.text, *later]))
        longest = max(longest, len(encode(said)) + answer_len * (1 + len(prompt.later)))
    return longest


def contenders(config: "VllmConfig", draft_length: int) -> dict[str | None, list[str]]:
    """List the target's backends, each with the draft's that fit beside it. Raises Refused.

    The first of each is what would be chosen without a measurement.
    """
    from vllm.config import set_current_vllm_config

    from vllm_accel.plan import policy, reading  # They import vLLM.

    setup, card = Setup.from_config(config), current_card()
    assert setup.speculation is not None
    speculation = replace(setup.speculation, tokens=draft_length) if draft_length else None
    setup = replace(setup, speculation=speculation)
    with set_current_vllm_config(config):
        typical = layers.predicted(setup, "target")
        if card.backends is None or not policy.applies() or card.left_to_upstream(typical, setup):
            return {None: []}
        facts = reading.basic_facts(setup, card)
        facts = reading.with_offers(facts, also=card.timed_though_unlisted)
    target, draft = (backends.options(offer, facts, None) for offer in facts.offers.values())
    if not methods.used_by(speculation).has_draft:
        return {backend.name: [] for backend in _worth_timing(target)}
    drafts = [backend for backend in _worth_timing(draft) if backend.automatic]
    return {
        backend.name: [other.name for other in _worth_timing(ranking.beside(draft, [backend]))]
        for backend in _worth_timing(ranking.beside(target, drafts or _worth_timing(draft)))
    }


def _worth_timing(options: Options) -> list[Candidate]:
    if sound := ranking.contenders(options):
        return sound
    raise Refused(ranking.choose(options).findings[0].message)
