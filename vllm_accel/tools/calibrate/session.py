"""One run of calibrate: loads the engine, has the target answer, and searches."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from vllm_accel import methods, settings
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.configs import Fields, Model
from vllm_accel.methods import Method, aux_layers, bundled
from vllm_accel.methods.block import config as block
from vllm_accel.methods.draft import Draft
from vllm_accel.methods.eagle import fields
from vllm_accel.methods.reader import read
from vllm_accel.platforms.catalog import current_card
from vllm_accel.tools import engines, workload
from vllm_accel.tools.calibrate import corrected, search
from vllm_accel.tools.calibrate.scores import FEWEST_TEXTS, Score
from vllm_accel.tools.calibrate.search import Candidate, Ids
from vllm_accel.tools.prompts import Prompt
from vllm_accel.tools.serve_command import UsageError

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.v1.engine.llm_engine import LLMEngine

PROBE = "vllm_accel.tools.calibrate.probe.Probe"
ANSWER_LEN, LONGEST_TEXT, LARGEST_BLOCK = 64, 1024, 32
# A draft looks past the text, and vLLM skips it where the context has no room for that.
SPARE_TOKENS = 4


class CalibrationError(ValueError):
    """This draft cannot be measured on this target."""


class _StateMissing(CalibrationError):
    pass


@dataclass(frozen=True)
class Calibration:
    winner: Candidate
    candidates: list[Candidate]
    served: Ids
    """What the draft gets as it stands, with the plugin."""
    depth: int
    texts: int
    tokens: int
    source: Source
    """The draft's files."""
    corrected_config: Fields
    layout: str | None = None
    """Of a block draft, as measured."""
    served_layout: str | None = None


def calibrate(
    target: str,
    draft_name: str,
    flags: Sequence[str],
    prompts: Sequence[Prompt],
    progress: Callable[[str], None],
) -> Calibration:
    """Raises CalibrationError, UsageError, or whatever keeps vLLM from loading the models."""
    progress("Loading the target and the draft")
    draft_name, chosen = bundled.resolve(draft_name), settings.AUX_LAYERS.value()
    os.environ.setdefault(settings.AUX_LAYERS.name, "")  # vLLM learns of it as the plugin loads
    arguments = engines.arguments(target, flags)
    if arguments.pipeline_parallel_size > 1:
        raise UsageError("Every layer has to be on one rank: use --tensor-parallel-size instead.")
    given = arguments.speculative_config or {}
    access = Access(given.get("revision"), arguments.download_dir, may_download=True)
    draft = read(draft_name, access)
    method = draft.method if draft.method and draft.method in methods.BLOCK else methods.EAGLE3
    speculative = engines.speculative(arguments, draft_name, method)
    model = Model.from_config(arguments.create_model_config())
    depth = model.depth
    declared, served, count = _as_it_stands(draft, method, model)
    origins, served = search.starting_points(declared, count, depth), chosen or served
    if len(served) == count:
        origins.setdefault(served, settings.AUX_LAYERS.name if chosen else "default")

    room = min(model.max_length, LONGEST_TEXT)
    # The draft's own ids may be out of range, or at odds with each other.
    os.environ[settings.AUX_LAYERS.name] = ",".join(map(str, aux_layers.spread(count, depth)))
    engine = engines.start(for_measuring(arguments, speculative, room, len(prompts)))
    progress("Letting the target answer the prompts")
    layouts = _layouts(draft, method)
    spare = SPARE_TOKENS + max(each["length"] if each else 0 for each in layouts)
    texts = _texts(engine, prompts, room - spare)
    tried: set[Ids] = set()

    def score(layout: Fields | None, candidates: Sequence[Ids], text: int) -> list[Score]:
        tried.update(candidates)
        progress(f"Scoring candidates: {len(tried)} so far, on answer {text + 1} of {len(texts)}")
        return score_answer(engine, candidates, *texts[text], layout)

    def ranking(layout: Fields | None) -> list[Candidate]:
        scorer = partial(score, layout)
        try:
            return search.Search(scorer, len(texts), range(depth + 1)).run(origins)
        except _StateMissing:  # A model's own capture may lack the embeddings and the last state.
            return search.Search(scorer, len(texts), range(1, depth)).run(origins)

    rankings = [(ranking(each), each) for each in layouts]
    ranked, layout = min(rankings, key=lambda found: found[0][0].cross_entropy)
    winner, tokens = search.winner(ranked, origins), sum(len(answer) for _, answer in texts)
    found = winner, ranked, served, depth, len(texts), tokens, locate(draft_name, access)
    if layout is None:
        return Calibration(*found, corrected.config(draft, winner.aux_layers, model))
    first, as_served = layout["anchor_first"], block.anchor_first(draft.config, method.name)
    config = block.naming(draft.saved, winner.aux_layers, first)
    return Calibration(*found, config, block.LAYOUTS[first], block.LAYOUTS[as_served])


def _as_it_stands(draft: Draft, method: Method, target: Model) -> tuple[Ids, Ids, int]:
    """The ids that its config has, those that it gets, and how many states it takes."""
    reader = block if method in methods.BLOCK else fields
    if not reader.uses_aux_states(draft.config):
        raise CalibrationError("This draft takes only the target's last state: it has no layers.")
    if method not in methods.BLOCK:
        # Nested ids as they are written, since their two readings are a shift apart.
        written = draft.claims.ids or draft.claims.nested
        served = aux_layers.interpret(draft.claims, target.depth).ids
        return written, served, draft.state_count(target.hidden_size)
    if draft.dialect is None:
        raise CalibrationError(
            f"{draft.name} is of a class that was written for one model. Only DFlash and DSpark "
            "drafts with Qwen3's layers can be measured."
        )
    ids, count = block.layer_ids(draft.config), block.state_count(draft.config)
    return ids, ids or block.default_ids(count, target.depth), count


def _layouts(draft: Draft, method: Method) -> list[Fields | None]:
    """For a block draft, both ways to fill a block of its own size. Its own way comes first."""
    if method not in methods.BLOCK:
        return [None]
    own, mask = block.anchor_first(draft.config, method.name), block.mask_token(draft.config)
    length = block.trained_length(draft.config, method.name) or method.usual_length
    size = max(min(length + (not own), LARGEST_BLOCK), 2)
    return [
        {"mask_token": mask, "length": size - (not first), "anchor_first": first}
        for first in (own, not own)
    ]


def for_measuring(
    arguments: "EngineArgs", speculative: Fields, room: int, requests: int
) -> "EngineArgs":
    """The probe needs each text in one eager step, with nothing of it cached."""
    arguments.speculative_config = speculative | {"num_speculative_tokens": 1}
    arguments.worker_extension_cls = PROBE
    current_card().unshard_tokens(arguments.additional_config)
    arguments.enforce_eager, arguments.compilation_config.mode = True, None
    arguments.enable_prefix_caching = arguments.async_scheduling = False
    arguments.max_model_len, arguments.max_num_batched_tokens = room, 2 * LONGEST_TEXT
    arguments.max_num_seqs, arguments.long_prefill_token_threshold = requests, 0
    return arguments


def _texts(
    engine: "LLMEngine", prompts: Sequence[Prompt], room: int
) -> list[tuple[list[int], list[int]]]:
    """Each prompt with the target's own answer, which is the text that a draft has to guess."""
    answer_len = min(ANSWER_LEN, room // 2)
    questions = workload.tokenize(prompts, engine.get_tokenizer(), room - answer_len)
    answers = engines.complete(engine, questions, answer_len)
    # After the last token, which may end the text, there is nothing to guess.
    pairs = zip(questions, answers, strict=True)
    texts = [(question, each.tokens[:-1]) for question, each in pairs if len(each.tokens) > 1]
    if len(texts) < FEWEST_TEXTS:
        raise CalibrationError(
            f"The target answered only {len(texts)} of the prompts, and {FEWEST_TEXTS} are needed. "
            "Give others with --prompts."
        )
    return texts


def score_answer(
    engine: "LLMEngine",
    candidates: Sequence[Ids],
    question: list[int],
    answer: list[int],
    layout: Fields | None = None,
) -> list[Score]:
    text = question + answer
    blocks = layout and layout | {"tokens": text, "start": len(question)}
    plan = [list(ids) for ids in candidates], len(question), len(text), blocks
    engine.collective_rpc("accel_begin_pass", args=plan)
    engines.complete(engine, [text], 1)
    by_rank = engine.collective_rpc("accel_end_pass")
    if None in by_rank:
        raise _StateMissing("The target does not give the hidden state of each of its layers.")
    if not any(by_rank):
        raise CalibrationError("This release of vLLM did not run the draft over the prompt.")
    return [Score(len(answer), *sums) for sums in next(filter(None, by_rank))]
