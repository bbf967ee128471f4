"""One run of calibrate: loads the engine, has the target answer, and searches."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_accel import methods, settings
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.configs import Fields, Model
from vllm_accel.methods import aux_layers, bundled, reader
from vllm_accel.methods.block import config as block
from vllm_accel.methods.draft import Draft
from vllm_accel.methods.eagle import fields
from vllm_accel.platforms.catalog import current_card
from vllm_accel.tools import engines, workload
from vllm_accel.tools.calibrate import corrected, search
from vllm_accel.tools.calibrate.search import FEWEST_TEXTS, Ids, Score, ScoredLayers
from vllm_accel.tools.prompts import Prompt
from vllm_accel.tools.serve_command import UsageError

if TYPE_CHECKING:
    from vllm import EngineArgs

ANSWER_LEN, LONGEST_TEXT, LARGEST_BLOCK = 64, 1024, 32
# A draft looks past the text, and vLLM skips it where the context has no room for that.
SPARE_TOKENS = 4


class StateMissing(ValueError):
    """The target does not give the hidden state of each of its layers."""


@dataclass(frozen=True)
class Calibration:
    """`served` and `served_layout` are what the draft gets as it stands, with the plugin."""

    winner: ScoredLayers
    candidates: list[ScoredLayers]
    served: Ids
    needs_plugin: bool
    texts: int
    tokens: int
    source: Source
    corrected_config: Fields
    layout: str | None = None
    served_layout: str | None = None


def calibrate(
    target: str,
    name: str,
    flags: Sequence[str],
    prompts: Sequence[Prompt],
    announce: Callable[[str], None],
) -> Calibration:
    """Measure the draft of that name. It changes this process's variables."""
    announce("Loading the target and the draft")
    name, chosen = bundled.resolve(name), settings.AUX_LAYERS.value()
    os.environ.setdefault(settings.AUX_LAYERS.name, "")  # vLLM learns of it as the plugin loads.
    arguments = engines.arguments(target, flags)
    if arguments.pipeline_parallel_size > 1:
        raise UsageError("Every layer has to be on one rank: use --tensor-parallel-size instead.")
    revision = arguments.speculative_config.get("revision")
    draft = reader.read(name, access := Access(revision, arguments.download_dir, may_download=True))
    method = draft.method if draft.method in methods.BLOCK else methods.EAGLE3
    model = Model.from_config(arguments.create_model_config())
    declared, served, count = _as_it_stands(draft, model)
    origins, served = search.starting_points(declared, count, model.depth), chosen or served
    if len(served) == count:
        origins.setdefault(served, settings.AUX_LAYERS.name if chosen else "default")

    # The draft's own ids may be out of range, or at odds with each other.
    os.environ[settings.AUX_LAYERS.name] = ",".join(map(str, aux_layers.spread(count, model.depth)))
    room = min(model.max_length, LONGEST_TEXT)
    config = engines.speculative(arguments, name, method.name)
    engine = engines.start(for_measuring(arguments, config, room, len(prompts)))
    announce("Letting the target answer the prompts")
    layouts = _layouts(draft, method) if method in methods.BLOCK else [{}]
    texts = _texts(engine, prompts, room - SPARE_TOKENS - max(b.get("length", 0) for b in layouts))
    announce("Scoring choices of layers")

    def ranking(layout: Fields) -> tuple[list[ScoredLayers], Fields]:
        def scorer(choices: Sequence[Ids], text: int) -> list[Score]:
            return score_answer(engine, choices, *texts[text], layout)

        try:
            return search.search(scorer, len(texts), range(model.depth + 1), origins), layout
        except StateMissing:  # A model's own capture may lack the embeddings and the last state.
            return search.search(scorer, len(texts), range(1, model.depth), origins), layout

    ranked, layout = min(map(ranking, layouts), key=lambda pair: pair[0][0].cross_entropy)
    winner, tokens = search.winner(ranked, origins), sum(len(answer) for _, answer in texts)
    usual = layout or count == len(aux_layers.default_ids(model.depth))
    needs_plugin = not (usual and aux_layers.plain(winner.aux_layers, model.depth))
    common = winner, ranked, served, needs_plugin, len(texts), tokens, locate(name, access)
    if not layout:
        return Calibration(*common, corrected.config(draft, winner.aux_layers, model))
    best, own = layout["anchor_first"], layouts[0]["anchor_first"]
    config = block.naming(draft.saved, winner.aux_layers, best)
    return Calibration(*common, config, block.LAYOUTS[best], block.LAYOUTS[own])


def _as_it_stands(draft: Draft, target: Model) -> tuple[Ids, Ids, int]:
    """Return the ids in the draft's config, those that it gets, and how many states it takes."""
    if not (block if draft.method in methods.BLOCK else fields).uses_aux_states(draft.config):
        raise ValueError("This draft takes only the target's last state, so it has no layers.")
    if draft.method not in methods.BLOCK:
        # Nested ids as they are written, since their two readings are a shift apart.
        served = aux_layers.interpret(draft.claims, target.depth).ids
        written = draft.claims.ids or draft.claims.nested
        return written, served, draft.state_count(target.hidden_size)
    if draft.dialect is None:
        raise ValueError("Only DFlash and DSpark drafts with Qwen3's layers can be measured.")
    ids, count = block.layer_ids(draft.config), block.state_count(draft.config)
    return ids, ids or block.default_ids(count, target.depth), count


def _layouts(draft: Draft, method: methods.Method) -> list[Fields]:
    """List both ways to fill a block of the draft's own size. Its own way comes first."""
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
    """Set the engine up for the probe, which needs each text in one eager step, uncached."""
    arguments.speculative_config = speculative | {"num_speculative_tokens": 1}
    arguments.worker_extension_cls = "vllm_accel.tools.calibrate.probe.Probe"
    current_card().unshard_tokens(arguments.additional_config)
    arguments.enforce_eager, arguments.compilation_config.mode = True, None
    arguments.enable_prefix_caching = arguments.async_scheduling = False
    arguments.max_model_len, arguments.max_num_batched_tokens = room, 2 * LONGEST_TEXT
    arguments.max_num_seqs, arguments.long_prefill_token_threshold = requests, 0
    return arguments


def _texts(
    engine: engines.Engine, prompts: Sequence[Prompt], room: int
) -> list[tuple[list[int], list[int]]]:
    """Pair each prompt with the target's own answer, which is what a draft has to guess."""
    answer_len = min(ANSWER_LEN, room // 2)
    questions = workload.tokenize(prompts, engine.get_tokenizer(), room - answer_len)
    # After the last token, which may end the text, there is nothing to guess.
    answers = [answer.tokens[:-1] for answer in engines.complete(engine, questions, answer_len)]
    texts = [pair for pair in zip(questions, answers, strict=True) if pair[1]]
    if len(texts) < FEWEST_TEXTS:
        raise ValueError("The target answered too few of the prompts. Give others in --prompts.")
    return texts


def score_answer(
    engine: engines.Engine,
    choices: Sequence[Ids],
    question: list[int],
    answer: list[int],
    layout: Fields | None = None,
) -> list[Score]:
    text = question + answer
    engine.collective_rpc("accel_begin_pass", args=(choices, text, len(question), layout))
    engines.complete(engine, [text], 1)
    by_rank = engine.collective_rpc("accel_end_pass")
    if None in by_rank:
        raise StateMissing(StateMissing.__doc__)
    if not any(by_rank):
        raise ValueError("This release of vLLM did not run the draft over the prompt.")
    return [Score(len(answer), *sums) for sums in next(filter(None, by_rank))]
