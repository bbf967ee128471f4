"""The same model and weights in transformers and in llama.cpp, timed as our engine is."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.host.engine import Throughput
from vllm_accel.tools import demo

GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def load(dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(demo.TARGET, dtype=dtype)


class Transformers:
    def __init__(self, dtype: torch.dtype) -> None:
        self._model = load(dtype)

    def time(self, prompts: Sequence[list[int]], new_tokens: int) -> Throughput:
        ids, start = torch.tensor(prompts), time.perf_counter()
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=new_tokens,
            eos_token_id=None,
        )
        return Throughput(output.numel() - ids.numel(), time.perf_counter() - start)


class LlamaCpp:
    def __init__(self, folder: Path, threads: int) -> None:
        import llama_cpp

        path = folder / "model.gguf"
        _write_gguf(load(torch.float32), path)
        self._api = llama_cpp
        self._llama = llama_cpp.Llama(
            str(path), n_ctx=demo.MAX_MODEL_LEN, n_threads=threads, n_threads_batch=threads
        )

    def time(self, prompts: Sequence[list[int]], new_tokens: int) -> Throughput:
        (prompt,), start = prompts, time.perf_counter()
        tokens = list(islice(self.greedy(prompt), new_tokens))
        return Throughput(len(tokens), time.perf_counter() - start)

    def greedy(self, pending: list[int]) -> Iterator[int]:
        """Straight from the logits, to spare llama.cpp its sampler chain."""
        import numpy as np

        self._llama.reset()
        while True:
            self._llama.eval(pending)
            logits = self._api.llama_get_logits_ith(self._llama.ctx, -1)
            pending = [int(np.ctypeslib.as_array(logits, [self._llama.n_vocab()]).argmax())]
            yield pending[0]


def _write_gguf(model: Any, path: Path) -> None:
    """F16 matrices and float32 norms, as llama.cpp's converter writes them, with no tokenizer."""
    from gguf import GGUFWriter

    config, writer = model.config, GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        for theirs, gguf_name in GGUF_NAMES.items():
            name = name.replace(theirs, gguf_name)
        writer.add_tensor(name, (weight.half() if weight.dim() == 2 else weight).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
