"""What must work on every release. Each case raises if it does not."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support import engines
from tests.support.server import serve
from tests.support.targets import NEW_TOKENS, tiny

ACCEPTED = "vllm:spec_decode_num_accepted_tokens"
DEVICES = {"host": [], "mi300x": ["--device", "mi300x"], "910b": ["--device", "910b"]}
DRAFT_STYLES = {"llama": "llama", "deepseek-v3": "mla-v2"}


def doctor():
    """Its report, which names each patch's state."""
    command = [Path(sys.executable).with_name("vllm-accel"), "doctor", "--json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stdout, ended.stderr
    return json.loads(ended.stdout) | {"status": ended.returncode}


def write_drafts(folder):
    """The speculative config for each target."""
    from tests.support.drafts import draft

    return {
        name: draft(folder / name, tiny(name), style).speculative_config()
        for name, style in DRAFT_STYLES.items()
    }


def check(speculative, device):
    from tests.tools.check import running

    report = running.check(tiny("llama").path, speculative["model"], *DEVICES[device])
    assert report.status != 2, report.err
    assert not report.problems, " ".join(report.problems)
    assert report.status == 0
    assert report.aux_layers["ids"] == [2, 4, 5]
    assert report.backends.keys() == {"target", "draft"}
    assert report.memory["fits"]


def eagle3(name, speculative):
    target = tiny(name)
    llm = engines.start(target, speculative, disable_log_stats=False)
    llm.apply_model(engines.route_in_float32)
    assert engines.greedy(llm, target.prompts) == target.answers, "Its tokens differ."
    counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    # A draft that is given the wrong states still has a few lucky guesses.
    assert counters[ACCEPTED] >= NEW_TOKENS, f"It accepted {counters[ACCEPTED]} draft tokens."


def hooked(folder):
    """GPT-2 has no Eagle3 support in vLLM, so its states come from our hooks."""
    import torch

    from tests.support_matrix import checkpoints, reference, trial

    original = checkpoints.write_target("GPT2LMHeadModel", folder / "gpt2")
    speculative = checkpoints.write_draft(folder / "gpt2-draft", trial.IDS, own_head=False)
    llm, outputs = trial.start(folder / "gpt2", speculative, has_weights=True), []
    [model] = llm.apply_model(lambda model: model)
    model.register_forward_hook(lambda _, __, output: outputs.append(torch.stack(output[1])))
    [answer] = engines.greedy(llm, [trial.PROMPT], 3)

    logits, states = reference.computed_by(original, trial.PROMPT + answer)
    length = len(trial.PROMPT)
    assert reference.are_greedy(answer, logits[length - 1 : -1]), "Its tokens differ."
    expected = torch.stack([states[each][:length] for each in trial.IDS])
    assert reference.close(outputs[0][:, :length], expected), "Its states differ."


def server(speculative, forked):
    engines.inspect_models_in_process()
    target = tiny("llama")
    flags = ["--dtype=float32", "--max-model-len=128", "--max-num-seqs=4"]
    flags += ["--kv-cache-memory-bytes=16777216", "--speculative-config", json.dumps(speculative)]
    with serve(target.path, *flags, forked=forked) as running:
        answer = running.client.chat.completions.create(
            model=str(target.path),
            messages=[{"role": "user", "content": _words(target.prompts[0])}],
            temperature=0,
            max_tokens=5,
        )
        metrics = running.get("/metrics").splitlines()
    said = answer.choices[0].message.content.strip()
    assert said == _words(target.answers[0][:5]), "Its text differs."
    [accepted] = (line for line in metrics if line.startswith(f"{ACCEPTED}_total"))
    assert float(accepted.split()[-1]) > 0, "It accepted no draft token."


def _words(tokens):
    return " ".join(f"t{token}" for token in tokens)
