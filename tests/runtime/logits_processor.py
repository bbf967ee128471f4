"""A custom logits processor that reads the history, for model runner V2 from vLLM 0.35."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


class BanEcho(LogitsProcessor):
    """Bans the token that stands `extra_args["echo"]` places back, beyond any draft token."""

    def __init__(self, vllm_config, req_states):
        self.history, self.distances = req_states.all_token_ids, {}

    def add_request(self, req_idx, sampling_params):
        self.distances[req_idx] = (sampling_params.extra_args or {}).get("echo")
        return self.distances[req_idx] is not None

    def apply(self, logits, ctx):
        for scores, row, place in zip(logits, ctx.expanded_idx_mapping, ctx.pos, strict=True):
            if distance := self.distances[int(row)]:
                scores[self.history.gpu[row, place + 1 - distance]] = -torch.inf
        return logits
