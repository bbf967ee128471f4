"""Builds the engine's config, and reads from it what there is to time. Loads no weights."""

import inspect
from typing import Any

from vllm_accel import settings
from vllm_accel.platforms import measured
from vllm_accel.tools import engines
from vllm_accel.tools.serve_command import UsageError
from vllm_accel.tools.tune.records import Candidates, Task

# The concurrencies, the context that is timed, and the length of an answer.
ON_A_CARD = (1, 4, 16, 64), 2048, 128
ON_THE_HOST = (1, 4, 16), 128, 64


def list_candidates(task: Task) -> Candidates:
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
    selector = getattr(inspect.getmodule(type(current_platform)), "selector", None)
    return Candidates(
        key=measured.key(config),
        folder=str(measured.folder().absolute()),
        contenders={each: _contenders(selector, config, each) for each in (0, *task.draft_lengths)},
        speculative=speculative,
        takes_schedule=hasattr(config.speculative_config, engines.SCHEDULE_KEY),
        max_num_seqs=most,
        concurrencies=task.concurrencies or tuple(sorted({min(n, most) for n in concurrencies})),
        input_len=task.input_len or min(input_len, room // 2),
        answer_len=answer_len,
    )


def _contenders(selector: Any, config: Any, draft_length: int) -> dict[str | None, list[str]]:
    if selector is None or settings.MODE.value() != "on":
        return {None: []}
    return selector.contenders(config, draft_length)
