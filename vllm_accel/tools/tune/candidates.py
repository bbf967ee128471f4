"""Builds the engine's config, and reads from it what there is to time. Loads no weights."""

from dataclasses import replace

from vllm_accel.compat.attention import Layer
from vllm_accel.compat.configs import Setup
from vllm_accel.findings import Refused
from vllm_accel.platforms.catalog import current_card
from vllm_accel.selection import ranking
from vllm_accel.selection.options import Candidate, Options
from vllm_accel.startup import backends, tuned
from vllm_accel.startup.card import Card
from vllm_accel.tools import engines
from vllm_accel.tools.serve_command import UsageError
from vllm_accel.tools.tune.records import Candidates, Task

# The concurrencies, the context that is timed, and the length of an answer.
ON_A_CARD = (1, 4, 16, 64), 2048, 128
ON_THE_HOST = (1, 4, 16), 128, 64


def list_candidates(task: Task) -> Candidates:
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform

    arguments = engines.arguments(task.target, task.flags)
    speculative = engines.eagle3(arguments, task.draft)
    arguments.speculative_config = speculative | {"num_speculative_tokens": task.draft_lengths[0]}
    config = engines.config(arguments)

    concurrencies, input_len, answer_len = (
        ON_THE_HOST if current_platform.device_type == "cpu" else ON_A_CARD
    )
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
    setup, card, lengths = Setup.of(config), current_card(), (0, *task.draft_lengths)
    with set_current_vllm_config(config):
        found = {each: contenders(setup, card, each) for each in lengths}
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
    )


def contenders(setup: Setup, card: Card, draft_length: int) -> dict[str | None, list[str]]:
    """Each backend of the target, with the draft's that fit beside it. Raises Refused.

    The first of each is what would be chosen without a measurement.
    """
    from vllm_accel.startup import policy

    assert setup.speculation is not None
    speculation = replace(setup.speculation, tokens=draft_length) if draft_length else None
    setup = replace(setup, speculation=speculation)
    layers = Layer.foreseen(setup, "target"), Layer.foreseen(setup, "draft")
    if card.backends is None or not policy.applies() or card.left_to_upstream(layers[0], setup):
        return {None: []}
    also = card.timed_though_unlisted
    target, draft = (backends.options(each, setup, card, None, also) for each in layers)
    if not draft_length:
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
