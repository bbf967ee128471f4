"""Holds each proposal of an engine against the plain-torch draft."""

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from tests.support.eagle3 import Eagle3

TOLERANCE = 2e-4


@dataclass
class Overreading(Eagle3):
    """A draft whose queries see every row, and then `blank` slots that were never written."""

    blank: int = 0
    last_positions: tuple = ()

    def positions(self, count):
        """The second runner leaves stale ones in rejected rows. MLA turns by the target's."""
        stale = () if "kv_lora_rank" in self.config else self.last_positions
        return torch.tensor([*range(count - len(stale)), *stale])

    def attend(self, query, key, value, scale):
        key, value = (pad(each, (0, 0, 0, 0, 0, self.blank)) for each in (key, value))
        by_head = (each.transpose(0, 1) for each in (query, key, value))
        output = scaled_dot_product_attention(*by_head, scale=scale, enable_gqa=True)
        return output.transpose(0, 1).flatten(1)


@dataclass(frozen=True)
class Proposal:
    prompt: int
    step: int
    rejected: int
    """How many tokens the target had just rejected."""
    accepted: bool
    is_plain: bool
    """Whether its logits are the plain-torch draft's."""
    is_explained: bool
    """Whether they are those of a draft that reads one slot too many for each rejected token."""

    @property
    def may_overread(self):
        return self.step > 0 and self.rejected > 0


def judge(served, target, draft, **lent_weights):
    """Every proposal that the target could verify, each given the proposals before it."""
    model = Overreading.load(draft.path, target)
    model.weights |= lent_weights
    verdicts = []
    for index, prompt in enumerate(target.prompts):
        tokens, states = target.tokens(index), model.combine(target.states(index, draft.ids))
        rounds = {each.known: each for each in served.rounds if each.prompt == index}
        known, rejected = len(prompt) + 1, 0
        while known < len(tokens):
            drafted = rounds[known]  # It is there only if the engine accepted what it should have.
            past = tokens[:known], states[: known - 1], drafted.proposals
            references = _logits(model, *past, []), _logits(model, *past, drafted.rejected)
            guesses = zip(drafted.proposals, tokens[known:], strict=False)
            accepted = [*(guess == token for guess, token in guesses), False].index(False)
            for step, token in enumerate(drafted.proposals):
                seen = torch.tensor(drafted.logits[step])
                agreeing = [
                    token == seen.argmax().item() and seen.allclose(each[step], 0, TOLERANCE)
                    for each in references
                ]
                verdicts.append(Proposal(index, step, rejected, step < accepted, *agreeing))
            known, rejected = known + accepted + 1, len(drafted.proposals) - accepted
    return verdicts


def _logits(model, tokens, hidden, proposals, rejected):
    """Each later step overwrites one rejected row, and reaches one slot further past them."""
    rows = []
    for step in range(len(proposals)):
        left = rejected[step:] if step else []
        more_tokens, positions, states = zip(*left, strict=True) if left else [()] * 3
        reader = replace(model, blank=min(step, len(rejected)), last_positions=positions)
        output = reader.step(
            [*tokens, *proposals[:step], *more_tokens], torch.cat([hidden, torch.tensor(states)])
        )[len(hidden) - 1]
        rows.append(model._logits(output))
        hidden = torch.cat([hidden, model.handed_on(output[None])])
    return rows
