"""What a tiny target's states must be, by transformers or else by the target's own output."""

import re
from contextlib import suppress

import torch
from torch import nn

from tests.support_matrix.recipes import DEPTH

# Of the largest value. vLLM's own GELUs and routers differ from transformers' by a third of this.
# A wrong layer or convention differs by far more, which is checked for each architecture.
TOLERANCE = 5e-3


def close(found, expected):
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= TOLERANCE * expected.abs().max())


def computed_by(model, tokens, depth=DEPTH):
    """transformers' logits, and its state at each boundary."""
    last = []
    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    layers = next(each for each in lists if len(each) == depth)  # Towers have one layer.

    def keep(_layer, _args, output):
        last.append(output if isinstance(output, torch.Tensor) else output[0])

    # transformers gives the last state only after the final norm.
    with layers[-1].register_forward_hook(keep), torch.no_grad():
        output = model(input_ids=torch.tensor([tokens]), use_cache=False, output_hidden_states=True)
    return output.logits[0], [state[0] for state in (*output.hidden_states[:depth], last[-1])]


def are_greedy(tokens, logits):
    """Whether each token has the best logit of its row, short of rounding."""
    chosen = logits.gather(1, torch.tensor(tokens)[:, None])[:, 0]
    return bool((logits.max(dim=1).values - chosen <= TOLERANCE * logits.abs().max()).all())


def leads_to(state, output, model):
    """Whether the model's output is this state, under its final norm if it applies one."""
    norms = [
        module
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__
        and not re.search(r"\.\d+\.", name)  # within a layer
        and all(weight.shape == state.shape[1:] for weight in module.parameters())
        and not any(weight.is_meta for weight in module.parameters())
    ]
    candidates = [state]
    for norm in norms:
        with torch.no_grad(), suppress(RuntimeError):  # Beam's only hold weights.
            candidates.append(norm(state.clone()))
    return any(close(each[0] if isinstance(each, tuple) else each, output) for each in candidates)
