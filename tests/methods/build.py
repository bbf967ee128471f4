"""Writes the tiny pairs and their references. Needs transformers 5, and uses no vLLM."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.methods import drafters
from tests.methods.pairs import FEW_TOKENS, LENGTH, PAIRS, TARGETS
from tests.support.build_targets import _write_tokenizer as write_tokenizer
from tests.support.targets import NEW_TOKENS, PROMPT_LENGTHS, VOCABULARY

# Places in each answer, spaced so that steps differ in how many tokens they accept.
NOT_LEARNT = (5, 7, 10)
NEAR_TIE = 1e-3


@dataclass
class Text:
    tokens: torch.Tensor
    start: int
    """Of the answer."""
    states: torch.Tensor
    """[boundaries, tokens, width], the last one before the final norm."""
    final: torch.Tensor

    @property
    def labels(self):
        """-100 for each token that a draft does not learn."""
        labels = self.tokens.clone()
        labels[[*range(self.start + 1), *(self.start + each for each in NOT_LEARNT)]] = -100
        return labels


def build(name, folder):
    torch.manual_seed(0)
    config, drafter = TARGETS[PAIRS[name][0]], PAIRS[name][1]
    target = drafters.random_model(
        config, 20 if drafter in ("dflash", "distilled_dflash", "dspark") else 1
    ).requires_grad_(False)
    drafters.save(folder / "target", config, drafters.weights_of(target))
    write_tokenizer(folder / "target")
    allowed, count = (range(VOCABULARY), NEW_TOKENS) if drafter else (FEW_TOKENS, 2 * NEW_TOKENS)
    chats = (_without_ties(target, length, list(allowed), count) for length in PROMPT_LENGTHS)
    prompts, answers = zip(*chats, strict=True)
    texts = [_text(target, p, a) for p, a in zip(prompts, answers, strict=True)]
    reference = {"prompts": prompts, "answers": answers, "proposals": {}}
    if drafter:
        draft = getattr(drafters, drafter)(target, config)
        _train(draft, texts)
        with torch.no_grad():
            draft.save(folder)
            for variant in draft.variants:
                reference["proposals"][variant] = dict(_proposals(draft, texts, variant))
        torch.save([each.states for each in texts], folder / "states.pt")
    (folder / "reference.json").write_text(json.dumps(reference))


def _without_ties(model, length, allowed, count):
    """A prompt, and a greedy answer in which rounding could change no token."""
    tokens = torch.randint(VOCABULARY, (length,)).tolist()
    for _ in range(count):
        best = model(torch.tensor([tokens]), use_cache=False).logits[0, -1, allowed].topk(2)
        if best.values[0] - best.values[1] < NEAR_TIE:
            return _without_ties(model, length, allowed, count)
        tokens.append(allowed[best.indices[0]])
    return tokens[:length], tokens[length:]


def _text(model, prompt, answer):
    tokens, body, last = torch.tensor(prompt + answer), model.base_model, []
    norm = getattr(body, "norm", None) or body.ln_f
    with norm.register_forward_pre_hook(lambda _, args: last.append(args[0])):
        *states, final = model(
            tokens[None], use_cache=False, output_hidden_states=True
        ).hidden_states
    return Text(tokens, len(prompt), torch.cat([*states, *last]), final[0])


def _train(draft, texts):
    """On the answers themselves, so that an engine both accepts and rejects tokens."""
    optimizer = torch.optim.Adam(draft.parameters(), lr=1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        sum(map(draft.loss, texts)).backward()
        optimizer.step()


def _proposals(draft, texts, variant):
    """After each known text. A proposal ends before a token that rounding could change."""
    for text in texts:
        for known in range(text.start + 1, len(text.tokens)):
            best = draft.propose(text, known, LENGTH, variant).topk(2)
            clear = (best.values[:, 0] - best.values[:, 1] > NEAR_TIE).cumprod(0).sum()
            yield str(text.tokens[:known].tolist()), best.indices[:clear, 0].tolist()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in PAIRS:
        build(name, Path(sys.argv[1], name))
