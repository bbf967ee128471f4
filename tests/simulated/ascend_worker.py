"""What vllm-ascend's worker does, as far as CPU tensors allow. Call these in `on_ascend`."""

import importlib
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch

from tests.simulated import ascend_operators

BLOCK = 128
# The parts of a layer that need the NPU's own kernels, and play no part in capture.
SUBLAYERS = {
    "minimax_m2": ("minimax_m2", "MiniMaxM2Attention", "MiniMaxM2MoE"),
    "deepseek_v3": ("deepseek_v2", "DeepseekV2MLAAttention", "DeepseekV2MoE", "DeepseekV2MLP"),
}


def start_worker(config):
    """Load the worker's patches, as its constructor does, and form a group of one."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm_ascend.utils import adapt_patch

    adapt_patch()
    torch.npu.current_device = lambda: 0
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, "tcp://127.0.0.1:0", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")


class StandIn(torch.nn.Module):
    """A small random network in place of a layer's attention or experts."""

    # DeepSeek reads these of its experts, for load balancing.
    experts = n_logical_experts = n_physical_experts = n_local_physical_experts = None
    n_routed_experts = n_shared_experts = n_redundant_experts = None

    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(width, width))

    def forward(self, *args, hidden_states=None, **kwargs):
        if hidden_states is None:
            hidden_states = next(each for each in args if each.is_floating_point())
        return torch.tanh(hidden_states @ self.weight)


def captured_and_expected(config, ids):
    """The aux states from the patched decoder, and from a plain loop over its weights."""
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader.utils import initialize_model

    shape = config.model_config.hf_config
    module, *sublayers = SUBLAYERS[shape.model_type]
    module = importlib.import_module(f"vllm.model_executor.models.{module}")

    def init(self, *args, **kwargs):
        StandIn.__init__(self, shape.hidden_size)

    torch.manual_seed(0)
    tokens, positions = torch.randint(shape.vocab_size, (9,)), torch.arange(9)
    with ExitStack() as stack, set_current_vllm_config(config), torch.no_grad():
        for name in sublayers:
            stand_in = type(name, (StandIn,), {"__init__": init})
            stack.enter_context(mock.patch.object(module, name, stand_in))
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.normal_(std=0.5)
        model.set_aux_hidden_state_layers(ids)
        with set_forward_context(None, config, num_tokens=len(tokens)):
            _, captured = model(tokens, positions)
        streams = _residual_streams(model.model, tokens, shape.rms_norm_eps)
    return torch.stack(captured).tolist(), torch.stack([streams[each] for each in ids]).tolist()


def _residual_streams(decoder, tokens, epsilon):
    streams = [decoder.embed_tokens.weight[tokens]]
    for layer in decoder.layers:
        stream = streams[-1]
        norms = layer.input_layernorm, layer.post_attention_layernorm
        sublayers = [each for each in layer.children() if isinstance(each, StandIn)]
        for norm, sublayer in zip(norms, sublayers, strict=True):
            stream = stream + sublayer(
                torch.rms_norm(stream, stream.shape[1:], norm.weight, epsilon)
            )
        streams.append(stream)
    return streams


def loaded_projection(config, rotation):
    """The draft's `fc` once it has loaded beside a target that QuaRot has rotated."""
    from safetensors.torch import save_file
    from vllm.compilation.backends import set_model_tag
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    save_file({"global_rotation": rotation}, f"{config.model_config.model}/rotation.safetensors")
    if find_spec(name := "vllm_ascend.patch.worker.patch_draft_quarot"):
        importlib.import_module(name).patch_load_weights(config)  # as their runner does
    draft = config.speculative_config.draft_model_config
    with set_current_vllm_config(config), set_model_tag("eagle_head"):
        model = initialize_model(config, model_config=draft)
        model.load_weights(get_model_loader(config.load_config).get_all_weights(draft, model))
    return model.model.fc.weight.tolist()


def attention_errors(config, backend, steps):
    """The backend's largest difference from plain attention, for each step of two requests.

    A step is vllm-ascend's name for its kind, and the number of new tokens of each request.
    """
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.v1.kv_cache_interface import AttentionSpec
    from vllm_ascend.ascend_forward_context import _EXTRA_CTX

    heads, kv_heads, size, dtype = 8, 2, 128, torch.float16
    registered = ascend_operators.install()
    torch.manual_seed(0)
    totals = [sum(lengths) for lengths in zip(*(lengths for _, lengths in steps), strict=True)]
    queries, keys, values = (
        [torch.randn(total, count, size, dtype=dtype) for total in totals]
        for count in (heads, kv_heads, kv_heads)
    )
    table = torch.tensor([[4, 1], [2, 3]], dtype=torch.int32)
    errors, ends = {}, [0, 0]
    with set_current_vllm_config(config):
        spec = AttentionSpec(block_size=BLOCK, num_kv_heads=kv_heads, head_size=size, dtype=dtype)
        builder = backend.get_builder_cls()(spec, ["layer"], config, torch.device("cpu"))
        attention = backend.get_impl_cls()(
            heads, size, size**-0.5, kv_heads, None, None, "auto", None, "decoder", None
        )
        layer = SimpleNamespace(layer_name="layer", _k_scale_float=1.0, _v_scale_float=1.0)
        shape = backend.get_kv_cache_shape(5, BLOCK, kv_heads, size)
        cache = tuple(torch.full(shape, torch.nan, dtype=dtype))
        for kind, lengths in steps:
            spans = [slice(end, end + length) for end, length in zip(ends, lengths, strict=True)]
            ends = [span.stop for span in spans]
            metadata = builder.build(0, _batch(kind, spans, table))
            new = [
                torch.cat([each[span] for each, span in zip(tensors, spans, strict=True)])
                for tensors in (queries, keys, values)
            ]
            output = torch.empty_like(new[0])
            with set_forward_context(None, config, num_tokens=len(output)):
                _EXTRA_CTX.capturing = False
                attention.forward(layer, *new, cache, metadata, output)
            expected = torch.cat(
                [
                    _causal_attention(*sequence)[span]
                    for *sequence, span in zip(queries, keys, values, spans, strict=True)
                ]
            )
            errors[kind] = (output.float() - expected).abs().max().item()
    del registered
    return errors


def _batch(kind, spans, table):
    from vllm_ascend.attention.attention_v1 import AscendAttentionState
    from vllm_ascend.attention.utils import AscendCommonAttentionMetadata

    lengths = [span.stop - span.start for span in spans]
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    ends = torch.tensor([span.stop for span in spans], dtype=torch.int32)
    slots = [
        blocks[position // BLOCK] * BLOCK + position % BLOCK
        for blocks, span in zip(table.tolist(), spans, strict=True)
        for position in range(span.start, span.stop)
    ]
    return AscendCommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=ends,
        seq_lens_cpu=ends,
        num_reqs=len(spans),
        num_actual_tokens=len(slots),
        max_query_len=max(lengths),
        max_seq_len=int(ends.max()),
        block_table_tensor=table,
        slot_mapping=torch.tensor(slots, dtype=torch.int32),
        attn_state=AscendAttentionState[kind],
    )


def _causal_attention(*sequence):
    by_head = (tensor.float().transpose(0, 1) for tensor in sequence)
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*by_head, is_causal=True, enable_gqa=True).transpose(0, 1)
