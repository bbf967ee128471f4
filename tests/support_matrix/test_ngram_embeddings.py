"""LongCat-Flash-Lite under Eagle3, against transformers' LongCat on embeddings made here."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import engines
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support_matrix import checkpoints, recipes, reference, trial
from vllm_accel.patching import Consequence

pytestmark = [pytest.mark.slow, pytest.mark.skipif(LINE in ("0.18", "0.23"), reason="no model")]

END, WIDTH, NEW_TOKENS = 99, 256, 8
LENGTHS = (2, 2, 3, 3)  # of the n-grams that each table of recipes.NGRAMS hashes
# Shorter than an n-gram; and prefilled in chunks, with an end of text just before the second.
PROMPTS = [[*range(1, 32), END, *trial.PROMPT], [7]]


def write_target(folder):
    """Returns what gives the right logits for a list of tokens."""
    model = checkpoints.write_target("LongcatFlashForCausalLM", folder)
    least = recipes.NGRAMS["ngram_vocab_size_ratio"] * recipes.VOCABULARY + 1
    tables = [torch.randn(least + 2 * at, WIDTH // 4) for at in range(4)]
    projections = [torch.randn(WIDTH, WIDTH // 4) / 4 for _ in tables]
    weights = load_file(folder / "model.safetensors")
    for name, tensors in (("embedders", tables), ("post_projs", projections)):
        for at, tensor in enumerate(tensors):
            weights[f"model.ngram_embeddings.{name}.{at}.weight"] = tensor
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | recipes.NGRAMS
    config |= {"architectures": ["LongcatFlashNgramForCausalLM"], "eos_token_id": END}
    (folder / "config.json").write_text(json.dumps(config))

    def embed_last(tokens):
        recent = tokens[::-1]
        recent = recent[: recent.index(END)] if END in recent else recent
        parts = [model.get_input_embeddings().weight[tokens[-1]]]
        for length, table, projection in zip(LENGTHS, tables, projections, strict=True):
            number = sum(x * recipes.VOCABULARY**at for at, x in enumerate(recent[:length]))
            parts.append(projection @ table[number % len(table)])
        return torch.stack(parts).mean(dim=0)

    @torch.no_grad()
    def logits(tokens):
        embeddings = torch.stack([embed_last(tokens[: at + 1]) for at in range(len(tokens))])
        return model(inputs_embeds=embeddings[None], use_cache=False).logits[0]

    return logits


def start(folder):
    logits = write_target(folder / "target")
    draft = checkpoints.write_draft(folder / "draft", trial.IDS, own_head=False, width=WIDTH)
    return trial.start(folder / "target", draft, has_weights=True), logits


def are_right(llm, logits):
    answers = engines.greedy(llm, PROMPTS, NEW_TOKENS)
    assert [len(answer) for answer in answers] == [NEW_TOKENS] * len(PROMPTS)
    return [
        reference.are_greedy(answer, logits(prompt + answer)[len(prompt) - 1 : -1])
        for prompt, answer in zip(PROMPTS, answers, strict=True)
    ]


def with_half_accepted(llm, prompt, answer):
    """The answer and its number of steps, if each draft has a right token and then a wrong one."""
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    text, steps, propose = [*prompt, *answer, 0, 0, 0], [], runner.speculator.propose

    def propose_half(*args, **kwargs):
        drafts = propose(*args, **kwargs)
        [slot] = runner.req_states.index_to_req_id
        steps.append(at := int(runner.req_states.total_len.gpu[slot]))
        return drafts.new_tensor([[text[at], text[at + 1] ^ 1]])

    runner.speculator.propose = propose_half
    return engines.greedy(llm, [prompt], NEW_TOKENS)[0], len(steps)


def test_speculation_leaves_the_output_as_it_is(tmp_path):
    def serve():
        llm, logits = start(tmp_path)
        assert are_right(llm, logits) == [True, True]
        [answer] = engines.greedy(llm, PROMPTS[1:], NEW_TOKENS)
        return answer, *with_half_accepted(llm, PROMPTS[1], answer)

    answer, again, steps = isolated(serve)
    assert again == answer
    assert steps < NEW_TOKENS


def test_rejected_tokens_change_it_without_the_patch(tmp_path):
    def serve():
        from vllm_accel.patches.longcat_ngram_history import LongcatNgramHistory

        LongcatNgramHistory.without = Consequence.CRASH  # Otherwise this start is refused.
        return are_right(*start(tmp_path))

    off = {"VLLM_ACCEL_DISABLE_PATCHES": "longcat-ngram-history"}
    assert isolated(serve, env=off) == [False, False]
