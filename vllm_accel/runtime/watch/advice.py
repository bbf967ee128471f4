"""What to log when speculation may not pay: the likely causes, and the command to run."""

import shlex
from collections.abc import Iterator

from vllm_accel import methods, settings
from vllm_accel.compat.configs import Setup
from vllm_accel.methods import aux_layers
from vllm_accel.methods.aux_layers import AuxLayers, Origin
from vllm_accel.plan.plan import Plan
from vllm_accel.runtime.watch.verdict import Judge, Judgement, Verdict

BASES = {
    "estimated": "estimated from the models' shapes",
    "measured": "measured by vllm-accel tune",
}


def advice(judgement: Judgement, judge: Judge, setup: Setup, plan: Plan) -> str:
    """Name the draft's possible faults only if the load and the draft length cannot explain it."""
    title, tally = judge.method.title, judge.tally
    load = f"{tally.load} request{'s' * (tally.load != 1)} at once"
    rate = f"{tally.first_token_rate:.1%} of first draft tokens are accepted"
    gained = f"its acceptance length is {tally.acceptance_length:.2f}"
    if judgement.verdict is Verdict.UNMEASURED:
        return (
            f"{title} may or may not pay with {load}: {gained}, but the break-even at that load "
            f"has not been measured. {_choose_a_length(setup, plan)}"
        )
    if judgement.verdict is Verdict.COLLAPSED:
        return (
            f"{title}'s acceptance has collapsed: {rate}, so this server is probably slower than "
            f"it is without a draft. {_mend_the_draft(setup, plan)}"
        )
    finding = f"{title} does not pay with {load}: {gained}"
    if basis := BASES.get(judgement.basis or ""):
        finding += f", under the break-even of {judgement.break_even:.2f} that was {basis}"
    if judge.blames_the_draft:
        return (
            f"{finding}. Only {rate}, so the load is not the cause. {_mend_the_draft(setup, plan)}"
        )
    if not basis:
        return (
            f"{finding}, and a draft costs more than that saves, so none is made. To compare it "
            f"with other methods, run: {_command('tune', setup)}"
        )
    cause = "num_speculative_tokens is too high for it"
    light = judge.break_even.bounds(tally.draft_length, load=1)
    if light and light.high <= tally.acceptance_length:
        cause = f"the cause is the load: with one request, the break-even is {light.high:.2f}"
    return f"{finding}. The draft works, since {rate}, and {cause}. {_choose_a_length(setup, plan)}"


def _choose_a_length(setup: Setup, plan: Plan) -> str:
    if plan.length_could_vary:
        return f"Set {settings.DRAFT_LENGTH.name}=auto, so that the draft length follows the load."
    return f"To measure each draft length at this load, run: {_command('tune', setup)}"


def _mend_the_draft(setup: Setup, plan: Plan) -> str:
    layout = plan.draft.layout if plan.draft.layout_guessed else None
    causes = enumerate(_causes(setup, plan.aux_layers, layout), 1)
    remedy = f"compare it with other methods: {_command('tune', setup)}"
    if methods.used_by(setup.speculation) in methods.WITH_AUX_STATES and plan.aux_layers:
        remedy = f"measure the layers that the draft needs: {_command('calibrate', setup)}"
    return f"Likely causes: {' '.join(f'({n}) {cause}' for n, cause in causes)} To {remedy}"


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
