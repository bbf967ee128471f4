"""Reads a block draft, and checks that it can serve a target."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_accel import methods, settings
from vllm_accel.checkpoint import CheckpointError, tensors
from vllm_accel.checkpoint.errors import shown
from vllm_accel.checkpoint.sources import Source
from vllm_accel.findings import Finding, refusal
from vllm_accel.methods.aux_layers import name_layers
from vllm_accel.methods.base import DraftPlan, Method, Pairing
from vllm_accel.methods.block import config as block
from vllm_accel.methods.draft import Draft, VocabularyMap, is_quantised, left_to_vllm, unread
from vllm_accel.methods.eagle import fit
from vllm_accel.methods.eagle.fit import ANOTHER_MODEL, INCOMPLETE, Target
from vllm_accel.methods.eagle.layout import canonical


def read(method: Method, draft: Draft, source: Source) -> Draft:
    saved = draft.saved
    draft = replace(draft, dialect=block.dialect(saved), config=block.flatten(saved), method=method)
    if draft.uninspected:
        return draft
    try:
        files, _ = tensors.weight_files(source)
        held = {canonical(name): tensor for name, tensor in tensors.in_files(source, files)}
        draft = replace(draft, weight_bytes=sum(tensor.size for tensor in held.values()))
        if draft.dialect is None or is_quantised(draft, held):
            return draft
        return replace(draft, tensors=held, vocabulary_map=VocabularyMap.from_tensors(source, held))
    except CheckpointError as error:
        return replace(draft, uninspected=error)


def plan_draft(method: Method, pairing: Pairing) -> tuple[DraftPlan, list[Finding]]:
    """Check a DFlash or DSpark draft against its target, and say which layout it has."""
    draft, model = pairing.draft, pairing.target
    plan, findings = left_to_vllm(method, pairing)
    if findings or not isinstance(draft, Draft) or draft.method not in methods.BLOCK:
        return plan, findings
    plan = replace(plan, dialect=draft.dialect, weight_bytes=draft.weight_bytes)
    if draft.dialect is None:  # It has a class of one model's own, which vLLM knows better.
        return plan, []
    anchor_first = block.anchor_first(draft.config, method.name)
    plan = replace(
        plan,
        layout=block.LAYOUTS[anchor_first],
        layout_guessed=anchor_first and block.setting(draft.config, block.LAYOUT) is None,
        block_config=draft.config,
    )
    if draft.uninspected:
        findings.append(unread("draft-tensors-unread", draft.uninspected))
    if model and model.hidden_size:
        findings += _findings(draft, Target.from_model(model))
    return plan, findings


def _findings(draft: Draft, target: Target) -> Iterator[Finding]:
    yield from _of_the_mask(draft, target)
    if draft.tensors is None:
        yield from fit.of_the_tokenizer(draft, target)
        return
    yield from _of_fc(draft, target)
    yield from fit.of_the_vocabulary(draft, target)
    yield from _of_rest(draft)


def _of_the_mask(draft: Draft, target: Target) -> Iterator[Finding]:
    token = block.mask_token(draft.config)
    size = next(iter(draft.shape("embed_tokens.weight")), target.vocab_size)
    if token is None:
        yield refusal(
            "draft-mask-token",
            "The draft's config has no mask_token_id, which stands for the tokens that it guesses. "
            "Add the one that it was trained with, in a copy of the draft.",
        )
    elif isinstance(token, int) and token >= size + -size % 64:  # vLLM pads the table.
        yield refusal(
            "draft-mask-token",
            f"The draft's mask_token_id is {token}, but the vocabulary has {size} tokens. "
            f"{ANOTHER_MODEL}",
        )


def _of_fc(draft: Draft, target: Target) -> Iterator[Finding]:
    if not block.uses_aux_states(draft.config):
        return
    if len(draft.shape("fc.weight")) != 2:
        yield refusal("draft-fc-missing", f"The draft has no matrix fc.weight. {INCOMPLETE}")
        return
    columns, count = draft.shape("fc.weight")[1], block.state_count(draft.config)
    width = draft.config.get("target_hidden_size") or draft.hidden_size
    if width not in (target.hidden_size, target.hidden_size * target.streams):
        yield refusal(
            "draft-fc-width",
            f"The draft's fc was made for a target of hidden size {width}, but this target's is "
            f"{target.hidden_size}. {ANOTHER_MODEL}",
        )
    elif columns != count * width:
        ids = block.layer_ids(draft.config)
        named = name_layers(ids) if ids else f"no layers, and the default is {count}"
        yield refusal(
            "draft-fc-count",
            f"The draft's fc takes {columns / width:g} hidden states, but its config names "
            f"{named}. Correct {block.OUTPUT_IDS} in a copy of the draft: "
            f"{settings.AUX_LAYERS.name} cannot change their number.",
        )


def _of_rest(draft: Draft) -> Iterator[Finding]:
    names = list(draft.tensors or ())
    markov = [name for name in names if name.startswith("markov_head.")]
    if any(part in name for name in markov for part in ("gate_proj", "joint_proj")):
        kind = block.setting(draft.config, "markov_head_type") or "gated"
        yield refusal(
            "draft-class-missing",
            f"The draft's Markov head is of the type {shown(kind)}, and vLLM has only the vanilla "
            "one. Use a draft that was trained with that.",
        )
    needed = ["hidden_norm", "norm"]
    needed += [
        f"layers.{index}.{part}"
        for index in range(min(draft.config.get("num_hidden_layers") or 0, len(names)))
        for part in ("self_attn.o_proj", "mlp.down_proj")
    ]
    if block.setting(draft.config, "markov_rank"):
        needed += ["markov_head.markov_w1", "markov_head.markov_w2"]
    if lacking := [f"{name}.weight" for name in needed if f"{name}.weight" not in names]:
        yield refusal("draft-tensors-missing", f"The draft lacks {fit.some(lacking)}. {INCOMPLETE}")
