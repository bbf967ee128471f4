"""A gated activation in plain torch, since vLLM's own need kernels that not every card has."""

import torch
from transformers.activations import ACT2FN


class Gated(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.activation = ACT2FN[name]

    def forward(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return self.activation(gate) * up
