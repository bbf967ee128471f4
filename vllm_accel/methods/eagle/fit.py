"""Whether a draft can serve a target, and the config that makes vLLM build it rightly."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from vllm_accel import methods, settings
from vllm_accel.checkpoint import NoWeights, Unreachable
from vllm_accel.checkpoint.errors import shown
from vllm_accel.compat.configs import Fields, Model
from vllm_accel.findings import Finding, Severity, note, refusal, warning
from vllm_accel.methods import length
from vllm_accel.methods.aux_layers import name_layers
from vllm_accel.methods.base import DraftPlan, Method, Pairing
from vllm_accel.methods.draft import Draft, unread, wrong_method
from vllm_accel.methods.eagle import dialects, fields, layout
from vllm_accel.methods.eagle.layout import Shape

ANOTHER_MODEL = "It was trained for another model."
INCOMPLETE = "Download it again, or ask its publisher for a complete export."
# ModelOpt's switches, each with the one value that vLLM computes.
FIXED_IN_VLLM = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}
# vLLM skips the first two, and itself says when it skips the last.
_NOT_WORTH_A_WORD = ("t2d", "rotary_emb.inv_freq", "mask_hidden")
# ModelOpt's Medusa heads guess further tokens, and feed nothing back into the draft.
_EXTRA_HEADS = "parallel_draft_heads."
# A head with this share of the vocabulary lacks only its padding. Pruning leaves far less.
_UNPRUNED = 0.95


@dataclass(frozen=True)
class Target:
    hidden_size: int
    vocab_size: int
    streams: int = 1
    """Of the residual. A model with several may hand over one state or all of them."""
    special_tokens: frozenset[int] = frozenset()

    @classmethod
    def from_model(cls, model: Model) -> "Target":
        streams, special = model.text_fields.get("hc_mult") or 1, _special(model.text_fields)
        return cls(model.hidden_size, model.vocab_size, streams, special)


def plan_draft(method: Method, pairing: Pairing) -> tuple[DraftPlan, list[Finding]]:
    """Check an Eagle3 draft against its target, and translate its config for vLLM."""
    draft, model = pairing.draft, pairing.target
    if not isinstance(draft, Draft):
        return DraftPlan(), [unread("draft-unreadable", draft)]
    served = model and config_for_serving(draft, model)
    plan = DraftPlan(
        draft.dialect,
        draft.weight_bytes,
        translation=(draft.saved, served) if served else None,
    )
    if wrong := wrong_method(draft, method, pairing.classes):
        return plan, [wrong]
    results = [unread("draft-tensors-unread", draft.uninspected)] if draft.uninspected else []
    if draft.dialect is None or model is None or not model.hidden_size:
        return plan, results
    target = Target.from_model(model)
    results += findings(draft, target, pairing.classes)
    if pairing.layers_chosen:
        results = [finding for finding in results if finding.id != "draft-fc-count"]
    if pairing.parallel_drafting:
        results += _of_parallel_drafting(draft)
    if draft.corrections:
        overruled = f"The draft's tensors overrule its config: {', '.join(draft.corrections)}."
        results.append(note("draft-config-overruled", overruled))
    trained = draft.config.get(length.LENGTH)
    if trained and trained < model.max_length:
        too_short = (
            f"The draft was made for {trained:,} tokens, and requests may have "
            f"{model.max_length:,}. Beyond its length, expect it to cost more than it saves."
        )
        results.append(note("draft-length", too_short))
    return replace(plan, max_length=trained, unused_tensors=_unused(draft, target)), results


def findings(draft: Draft, target: Target, classes: Collection[str]) -> list[Finding]:
    """Name what is wrong with a draft. `classes` are the architectures that this vLLM has.

    A refusal is for a draft that is certain to fail, or to propose nothing but noise.
    """
    first = [*_of_the_activation(draft), *_of_the_files(draft)]
    if isinstance(draft.uninspected, NoWeights | Unreachable):
        return [*first, *_of_the_config_alone(draft, target)]
    if draft.tensors is None:  # A quantised draft's vocabulary is still in its config.
        return [*first, *(of_the_tokenizer(draft, target) if draft.method else ())]
    return [
        *first,
        *_of_the_class(draft, classes),
        *_of_fc(draft, target),
        *of_the_vocabulary(draft, target),
        *_of_the_tensors(draft, target),
    ]


def _of_the_config_alone(draft: Draft, target: Target) -> Iterator[Finding]:
    """Judge a draft whose tensors, which may overrule its config, cannot be read."""
    doubts = list(of_the_tokenizer(draft, target))
    width = draft.config.get("target_hidden_size") or draft.hidden_size
    if width and width != target.hidden_size:
        widths = f"By its config, the draft takes states of width {width}, and the target's have "
        doubts.append(refusal("draft-fc-width", f"{widths}{target.hidden_size}. {ANOTHER_MODEL}"))
    return (replace(doubt, unconfirmed=doubt.severity is Severity.REFUSAL) for doubt in doubts)


def config_for_serving(draft: Draft, target: Model) -> Fields | None:
    """Return what `config_for_vllm` does, made long enough for this server's requests."""
    longer = length.stretched(draft.config, target.max_length)
    translated = config_for_vllm(replace(draft, config=longer), Target.from_model(target))
    # Of a config in no dialect that we know, only a length that it states is changed.
    return translated or length.long_enough(draft.saved, target.max_length)


def config_for_vllm(draft: Draft, target: Target) -> Fields | None:
    """Return what vLLM should find in the draft's config.json. None leaves that as it is."""
    if draft.dialect is None or draft.method in methods.BLOCK or not target.hidden_size:
        return None
    config = dict(draft.config)
    if draft.uses_aux_states:
        width = _state_width(draft, target)
        count = draft.state_count(width)
        # Left to itself, vLLM sizes fc from the nested ids, or else for three states.
        if {count, fields.state_count(config), len(draft.claims.nested) or 3} != {3}:
            config[fields.COUNT_KEY] = count
        if draft.tensors and width != _claimed_width(draft):
            config["target_hidden_size"] = width
    return dialects.unflatten(draft.saved, config)


def _claimed_width(draft: Draft) -> int:
    return draft.config.get("target_hidden_size") or draft.hidden_size


def _state_width(draft: Draft, target: Target) -> int:
    all_streams = target.hidden_size * target.streams
    return all_streams if _claimed_width(draft) == all_streams else target.hidden_size


def _of_the_activation(draft: Draft) -> Iterator[Finding]:
    if (name := fields.activation(draft.config)) == "silu":
        return
    from transformers.activations import ACT2FN

    if name not in ACT2FN:
        yield refusal(
            "draft-activation",
            f"The draft's hidden_act is {shown(name)}, which transformers does not know. "
            "Name the one that it was trained with, such as silu or gelu_pytorch_tanh.",
        )


def _of_the_files(draft: Draft) -> Iterator[Finding]:
    if draft.gone:
        yield warning(
            "draft-index-stale",
            f"The draft lacks {some(map(shown, draft.gone))}, which its index lists. This vLLM "
            "loads the other files; later ones refuse. Download it again, or correct the index.",
        )
    if draft.at_odds:
        yield warning(
            "draft-tensors-twice",
            f"The draft holds {some(map(shown, draft.at_odds))} twice, with different values, "
            "and vLLM keeps whichever it reads last. Keep only the trained one.",
        )
    if draft.foreign_embeddings:
        yield warning(
            "draft-embeddings-differ",
            "The draft's embed_tokens differ from the target's, and vLLM uses the draft's. Most "
            "trainers use the target's, and some then export untrained ones. Unless these were "
            "trained, remove embed_tokens.weight from a copy of the draft: it then takes the "
            "target's.",
        )


def _of_the_class(draft: Draft, classes: Collection[str]) -> Iterator[Finding]:
    if draft.architecture == fields.QWEN3 and fields.QWEN3 not in classes:
        yield refusal(
            "draft-class-missing",
            "The draft has QK norms (q_norm, k_norm), which this vLLM's draft classes lack. "
            "Use vLLM 0.35 or later, or a Llama-style draft.",
        )
    if fields.is_mla(draft.config) and (draft.flag("norm_before_fc") or not draft.uses_aux_states):
        yield refusal(
            "draft-class-missing",
            "vLLM's MLA draft always takes aux states, and has no norm_before_fc. "
            "Use a Llama-style draft.",
        )
    for switch, computed in FIXED_IN_VLLM.items():
        if fields.nested(draft.config).get(switch, computed) != computed:
            yield warning(
                "draft-switch-ignored",
                f"vLLM computes the draft as if {switch} were {str(computed).lower()}.",
            )


def _of_parallel_drafting(draft: Draft) -> Iterator[Finding]:
    """P-EAGLE fills the places of a step's later tokens with a trained state and token."""
    token = any(key in draft.config for key in ("ptd_token_id", "pard_token"))
    state = draft.tensors is None or any("mask_hidden" in name for name in draft.tensors)
    if not (token and state):
        lacking = "mask_hidden" if token else "ptd_token_id"
        yield refusal(
            "draft-not-parallel",
            f"parallel_drafting is set, but the draft has no {lacking}, so it was not trained for "
            "that. Leave parallel_drafting out.",
        )


def _of_fc(draft: Draft, target: Target) -> Iterator[Finding]:
    if not draft.uses_aux_states:
        return
    if len(draft.shape("fc.weight")) != 2:
        yield refusal(
            "draft-fc-missing",
            f"The draft takes aux hidden states, but has no matrix fc.weight to read them. "
            f"{INCOMPLETE}",
        )
        return
    columns, width = draft.shape("fc.weight")[1], _state_width(draft, target)
    ids = draft.claims.ids or draft.claims.nested
    stated = len(ids) or fields.state_count(draft.config)
    as_it_claims = columns == stated * _claimed_width(draft)
    if not columns or columns % width or (as_it_claims and _claimed_width(draft) != width):
        made_for = columns // stated if columns % stated == 0 else _claimed_width(draft)
        yield refusal(
            "draft-fc-width",
            f"The draft's fc was made for a target of hidden size {made_for}, but this target's "
            f"is {width}. {ANOTHER_MODEL}",
        )
    elif columns != (len(ids) or 3) * width:
        yield refusal(
            "draft-fc-count",
            f"The draft's fc takes {columns // width} hidden states, but its config names "
            f"{name_layers(ids) if ids else 'no layers, and the default is three'}. "
            f"Name the {columns // width} that it was trained on in {settings.AUX_LAYERS.name}.",
        )


def of_the_vocabulary(draft: Draft, target: Target) -> Iterator[Finding]:
    whole = draft.config.get("vocab_size") or target.vocab_size
    size, usable = _head_size(draft, target), min(whole, target.vocab_size)
    pruned = size < _UNPRUNED * usable
    if pruned and not draft.shape("d2t"):
        yield refusal(
            "draft-d2t-missing",
            f"The draft's vocabulary is pruned to {size} of {whole} tokens, but it has no d2t to "
            f"map them back, so its guesses would be wrong. {INCOMPLETE}",
        )
    if size < usable and not draft.shape("lm_head.weight"):
        yield refusal(
            "draft-head-missing",
            f"The draft's vocabulary is pruned, but it has no lm_head. {INCOMPLETE}",
        )
    mapped = draft.vocabulary_map
    if mapped and pruned and mapped.identity:
        yield warning(
            "draft-d2t-identity",
            f"The draft's d2t is all zeros, so it can guess only the first {size} tokens.",
        )
    elif mapped and (not mapped.distinct or (size < whole and not mapped.as_in_t2d)):
        fault = "and its t2d name different tokens" if mapped.distinct else "names a token twice"
        yield warning(
            "draft-d2t-inconsistent",
            f"The draft's d2t {fault}. vLLM goes by d2t, as offsets from each row's number. If "
            "few guesses are accepted, export the map again, as integers.",
        )
    # A head that is whole, and merely padded further than the target's, never picks its padding.
    limit = whole if mapped and mapped.identity else usable
    if mapped and not 0 <= mapped.lowest <= mapped.highest < limit:
        token = mapped.lowest if mapped.lowest < 0 else mapped.highest
        yield refusal(
            "draft-d2t-range",
            f"The draft's d2t points to token {token}, but the vocabulary has {limit}. It was "
            "trained for another model, or its d2t holds token ids in place of offsets.",
        )
    else:
        yield from of_the_tokenizer(draft, target)
    borrowed = [name for name in ("embed_tokens", "lm_head") if not draft.shape(f"{name}.weight")]
    if borrowed and draft.hidden_size != target.hidden_size:
        yield refusal(
            "draft-hidden-size",
            f"The draft has no {' or '.join(borrowed)} and so takes the target's, but its hidden "
            f"size is {draft.hidden_size} and the target's is {target.hidden_size}. "
            f"{ANOTHER_MODEL}",
        )


def of_the_tokenizer(draft: Draft, target: Target) -> Iterator[Finding]:
    whole = draft.config.get("vocab_size") or target.vocab_size
    sizes = (
        f"The draft was made for a vocabulary of {whole} tokens, and the target's has "
        f"{target.vocab_size}."
    )
    if abs(whole - target.vocab_size) > max(128, target.vocab_size // 100):
        # A target may have added tokens to the draft's vocabulary, but then it keeps some marks.
        drafts, targets = _special(draft.config), target.special_tokens
        yield refusal(
            "draft-vocabulary-other",
            f"{sizes} That is more than padding. Name a draft that was trained for this target.",
            unconfirmed=not (drafts and targets and drafts.isdisjoint(targets)),
        )
    elif whole != target.vocab_size:
        yield warning(
            "draft-vocabulary-size",
            f"{sizes} Unless that is padding, it was trained for another model.",
        )


def _special(config: Fields) -> frozenset[int]:
    named = (config.get(key) for key in ("bos_token_id", "eos_token_id"))
    tokens = (token for ids in named for token in (ids if isinstance(ids, list) else [ids]))
    return frozenset(token for token in tokens if isinstance(token, int))


def _of_the_tensors(draft: Draft, target: Target) -> Iterator[Finding]:
    saved = {name: each.shape for name, each in (draft.tensors or {}).items()}
    needed = _shapes_of_the_layers(draft)
    expected = needed | _shapes_around_the_layers(draft, target)
    absent = [name for name in expected if name not in saved and (name in needed or "norm" in name)]
    if lacking := [name for name in absent if "norm" not in name]:
        yield refusal("draft-tensors-missing", f"The draft lacks {some(lacking)}. {INCOMPLETE}")
    # Only the first layer has a use for hidden_norm.
    norms = [n for n in absent if "norm" in n and ("hidden_norm" not in n or "layers.0." in n)]
    if norms:
        yield warning(
            "draft-norms-missing",
            f"The draft lacks {some(norms)}, so vLLM puts ones in their place.",
        )
    if wrong := [name for name in expected if saved.get(name, expected[name]) != expected[name]]:
        name, *others = wrong
        likewise = f" Likewise {some(others)}." if others else ""
        yield refusal(
            "draft-tensor-shape",
            f"The draft's {name} is {list(saved[name])}, but its config and its other tensors "
            f"imply {list(expected[name])}.{likewise} Check that they belong together.",
        )
    unused = _unused(draft, target)
    if others := [name for name in unused if not name.startswith(_EXTRA_HEADS)]:
        yield warning(
            "draft-tensors-unused",
            f"vLLM has no use for the draft's {some(map(shown, others))}. The draft is loaded "
            "without that, and may not compute what it was trained to.",
        )
    elif unused:
        yield note(
            "draft-tensors-unused", "The draft's Medusa heads, which vLLM lacks, are left out."
        )


def _unused(draft: Draft, target: Target) -> tuple[str, ...]:
    if not draft.tensors:
        return ()
    expected = _shapes_of_the_layers(draft) | _shapes_around_the_layers(draft, target)
    return tuple(
        n for n in draft.tensors if n not in expected and not n.endswith(_NOT_WORTH_A_WORD)
    )


def _shapes_of_the_layers(draft: Draft) -> dict[str, Shape]:
    fused = bool(draft.shape(f"{layout.FIRST_ATTENTION}.qkv_proj.weight"))
    return layout.layer_shapes(draft.config, fused)


def _shapes_around_the_layers(draft: Draft, target: Target) -> dict[str, Shape]:
    width, size = draft.hidden_size, _head_size(draft, target)
    shapes: dict[str, Shape] = {
        "embed_tokens.weight": (draft.config.get("vocab_size") or 0, width),
        "lm_head.weight": (size, width),
        "d2t": (size,),
    }
    if not draft.uses_aux_states:
        return shapes
    columns = draft.shape("fc.weight")[-1:]  # _of_fc has judged these.
    shapes["fc.weight"] = (width, *columns)
    if draft.flag("norm_before_fc"):
        shapes["input_norm.weight"] = columns or draft.shape("input_norm.weight")
    if draft.flag("fc_norm"):
        state = _state_width(draft, target)
        count = min(draft.state_count(state), len(draft.tensors or ()))
        shapes |= {f"fc_norm.{index}.weight": (state,) for index in range(count)}
    return shapes


def _head_size(draft: Draft, target: Target) -> int:
    config = draft.config
    return config.get("draft_vocab_size") or config.get("vocab_size") or target.vocab_size


def some(names: Iterable[str]) -> str:
    listed = list(names)
    more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
    return ", ".join(listed[:3]) + more
