"""The warning for a draft that does not pay: the likely causes, and the command to run."""

import shlex
from collections.abc import Iterator

from vllm_accel import methods, settings
from vllm_accel.compat.configs import Setup
from vllm_accel.methods import aux_layers
from vllm_accel.methods.aux_layers import AuxLayers, Origin
from vllm_accel.runtime.watch.verdict import Tally, Verdict


def advice(
    verdict: Verdict,
    tally: Tally,
    setup: Setup,
    layers: AuxLayers | None,
    guessed_layout: str | None = None,
) -> str:
    method = methods.used_by(setup.speculation)
    causes, remedies = list(_causes(setup, layers, guessed_layout)), []
    if method in methods.WITH_AUX_STATES and layers:
        remedies.append(f"measure the layers that the draft needs: {_command('calibrate', setup)}")
    if verdict is Verdict.COLLAPSED:
        finding = (
            f"{method.title}'s acceptance has collapsed: {tally.first_token_rate:.1%} of first "
            "draft tokens are accepted, so this server is probably slower than it is without a "
            "draft."
        )
        remedies = remedies or [f"compare it with other methods: {_command('tune', setup)}"]
    else:
        how = "on this machine" if tally.basis == "measured" else "from the models' shapes"
        finding = (
            f"{method.title} does not pay at this load: its acceptance length is "
            f"{tally.acceptance_length:.2f}, under the break-even of {tally.break_even:.2f} "
            f"that was {tally.basis} {how}."
        )
        causes.insert(1, "num_speculative_tokens is too high for this concurrency.")
        remedies.append(f"choose a draft length: {_command('tune', setup)}")
    numbered = " ".join(f"({number}) {cause}" for number, cause in enumerate(causes, 1))
    return f"{finding} Likely causes: {numbered} To {' ; then, to '.join(remedies)}"


def _causes(setup: Setup, layers: AuxLayers | None, guessed_layout: str | None) -> Iterator[str]:
    assert setup.speculation is not None
    method = methods.used_by(setup.speculation)
    if method in methods.NGRAMS:
        yield "The answers seldom repeat earlier text, which is all that this method can propose."
        return
    if guessed_layout:
        yield (
            f"The draft runs {guessed_layout}, which is a guess: its config has no "
            "sample_from_anchor."
        )
    if layers and layers.ids:
        yield _doubt_about(layers)
    if setup.dummy_weights:
        yield "The weights are dummies."
    if method is methods.MTP:
        yield "The target was fine-tuned or merged, and its MTP head was not."
        if setup.target.quantization:
            yield "Quantising has dropped the head, or saved it otherwise than its config says."
    elif method is methods.DRAFT_MODEL:
        yield "The draft is of another family than the target, or tuned for another chat format."
    else:
        yield "The draft was trained for another model, or another fine-tune of this one."
    kept, whole = setup.speculation.draft_fields.get("draft_vocab_size"), setup.target.vocab_size
    if kept and kept < whole:
        yield (
            f"The draft knows {kept:,} of the target's {whole:,} tokens, "
            "and the requests are in a language or field that needs the others."
        )
    else:
        yield "The requests are unlike the text that the draft learnt from."
    if setup.cache_dtype.startswith("fp8"):
        yield "The draft does not tolerate an fp8 KV cache."


def _doubt_about(layers: AuxLayers) -> str:
    ids = ", ".join(map(str, layers.ids))
    if layers.guessed:
        return f"The draft's layer ids, {ids}, are a guess ({layers.reason})."
    source = settings.AUX_LAYERS.name if layers.origin is Origin.OVERRIDE else "its config"
    if not aux_layers.ascending(layers.ids):
        return f"The draft's layer ids, {ids} from {source}, are not in ascending order."
    return f"The draft's layer ids, {ids} from {source}, are not those that it was trained on."


def _command(verb: str, setup: Setup) -> str:
    words, speculation = ["vllm-accel", verb, setup.target.name], setup.speculation
    if speculation and speculation.draft and not speculation.draft_in_target:
        words += ["--draft", speculation.draft.name]
    if setup.parallel.tensor > 1:
        words += ["--tensor-parallel-size", str(setup.parallel.tensor)]
    if setup.target.trust_remote_code:
        words.append("--trust-remote-code")
    return shlex.join(words)
