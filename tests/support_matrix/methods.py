"""`python -m tests.support_matrix.methods`: tries the other methods on each text architecture."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import get_args

from filelock import FileLock

import tests.conftest  # noqa: F401  (keeps vLLM to loopback and one thread)
from tests.support.cache import cache_folder
from vllm_accel.methods import mtp_head, support_matrix
from vllm_accel.methods.support_matrix import Status

FILE = Path(__file__).with_name("methods.json")
LINE = "0.35"  # on which these trials last ran
TITLES = {
    "mtp": "MTP",
    "dflash": "DFlash",
    "dspark": "DSpark",
    "eagle": "EAGLE-1",
    "draft_model": "Draft model",
    "ngram": "ngram",
    "suffix": "Suffix",
}
NO_HEAD, FAILS = "", "fails"
LENGTH = 2
# Without speculation too, so their steps are held against plain decoding's.
STEPS_UNLIKE_A_PREFILL = ("LongcatFlashNgramForCausalLM", "MistralLarge4ForCausalLM")


def stored():
    return json.loads(FILE.read_text())["architectures"]


def servable():
    """The text architectures that run on the host."""
    records = support_matrix.releases()[LINE].architectures.items()
    ran = (Status.VERIFIED, Status.RUNS)
    return [name for name, each in records if each.status in ran and each.kind != "multimodal"]


def trial_of(architecture, method, folder):
    """The verdict, in a dict. The draft has dummy weights, so each step rejects."""
    from tests.support import engines
    from tests.support_matrix import checkpoints, examine, recipes, reference, trial

    trial.choose_variant(architecture)
    target = folder / "target"
    original = checkpoints.write_target(architecture, target)
    if method == "mtp" and not _declare_a_head(target):
        return {"verdict": NO_HEAD}
    width = recipes.FIELDS.get(architecture, {}).get("hidden_size", recipes.WIDTH)
    speculative = {"method": method, "num_speculative_tokens": LENGTH}
    if method not in ("ngram", "suffix"):
        speculative["draft_load_config"] = {"load_format": "dummy"}
    if config := _draft_config(method, width):
        (folder / "config.json").write_text(json.dumps(config))
        speculative["model"] = str(folder)
    engine_args = recipes.ENGINE_ARGUMENTS.get(architecture, {}) if original else {}
    start, plain = partial(trial.start, has_weights=original is not None, **engine_args), None
    if architecture in STEPS_UNLIKE_A_PREFILL:
        plain = examine.forked(folder / "log", lambda: trial.last_logprobs(start(target, None)))[1]
    llm = start(target, speculative)
    trial.expect_no_trace_of_rejected_tokens(llm, plain)
    if method in ("dflash", "dspark"):
        [model] = llm.apply_model(lambda model: model)
        return {"verdict": trial.judge(llm, model, original)[0].value}
    if original:
        [answer] = engines.greedy(llm, [trial.PROMPT], 4)
        logits = reference.computed_by(original, trial.PROMPT + answer)[0]
        if reference.are_greedy(answer, logits[len(trial.PROMPT) - 1 : -1]):
            return {"verdict": Status.VERIFIED.value}
    return {"verdict": Status.RUNS.value}


def _declare_a_head(target):
    """Whether vLLM then knows a class for it."""
    from vllm.config.speculative import MTPModelTypes, SpeculativeConfig
    from vllm.transformers_utils.config import get_config

    config = json.loads((target / "config.json").read_text())
    config |= dict.fromkeys(mtp_head.COUNTS[:3], 1)
    (target / "config.json").write_text(json.dumps(config))
    of_the_head = SpeculativeConfig.hf_config_override(get_config(target, False))
    return of_the_head.model_type in get_args(MTPModelTypes)


def _draft_config(method, width):
    from tests.support_matrix import recipes, trial

    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    plain = recipes.PLAIN | llama | {"hidden_size": width}
    own = {"target_layer_ids": [each - 1 for each in trial.IDS], "mask_token_id": 1}
    blocks = plain | {"model_type": "qwen3", "block_size": LENGTH + 1, "dflash_config": own}
    return {
        "eagle": plain,
        "draft_model": plain,
        "dflash": blocks | {"architectures": ["DFlashDraftModel"]},
        "dspark": blocks | {"architectures": ["DSparkDraftModel"], "markov_rank": 8},
    }.get(method)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help="run these again (default: the new ones)")
    parser.add_argument("--failed", action="store_true", help="run the trials that failed again")
    arguments = parser.parse_args()

    from tests.support_matrix import examine

    if support_matrix.installed() is not support_matrix.releases()[LINE]:
        parser.error(f"Run this in the environment of {LINE}.")
    examine.prepare()
    logs = cache_folder() / "support-matrix-methods"
    logs.mkdir(exist_ok=True)
    print(f"Each trial's log is in {logs}.")
    for name in arguments.architectures or servable():
        verdicts = {} if arguments.architectures else stored().get(name, {})
        for method in TITLES:
            if method not in verdicts or (arguments.failed and verdicts[method] == FAILS):
                (log := logs / f"{name}-{method}.log").write_text("")
                with tempfile.TemporaryDirectory() as folder:
                    found = examine.forked(log, trial_of, name, method, Path(folder))
                verdicts[method] = found.get("verdict", FAILS)
                print(name, method, verdicts[method], found.get("error", ""), flush=True)
        _store(name, verdicts)


def _store(name, verdicts):
    with FileLock(cache_folder() / "support_matrix.lock"):
        rows = sorted((stored() | {name: verdicts}).items())
        text = ",\n".join(f' "{key}": {json.dumps(row)}' for key, row in rows)
        scratch = FILE.with_suffix(".tmp")
        scratch.write_text(f'{{"format": 1, "architectures": {{\n{text}\n}}}}\n')
        scratch.replace(FILE)


if __name__ == "__main__":
    main()
