"""vLLM captures a full graph of a verify step only with metadata that is all decode."""

from pkgutil import resolve_name

import pytest
import torch

from tests.simulated import ascend_worker, cases
from tests.simulated.ascend import on_ascend
from tests.support import drafts, engines, targets
from tests.support.isolated import IsolatedError, isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

K, REQUESTS = 3, 2
ALL_DECODE = {"decodes": REQUESTS, "tokens": REQUESTS * (K + 1), "prefills": 0}
NOT_CAPTURED = "the backend offers no such graph"

TRITON_MLA = "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
ACCEL_MLA = "vllm_accel.platforms.attention.mla.AccelMLABackend"


def verify_batch():
    starts = torch.arange(REQUESTS + 1, dtype=torch.int32) * (K + 1)
    return {
        "query_start_loc": starts,
        "query_start_loc_cpu": starts,
        "seq_lens": starts.diff(),
        "num_reqs": REQUESTS,
        "num_actual_tokens": REQUESTS * (K + 1),
        "max_query_len": K + 1,
        "max_seq_len": K + 1,
        "block_table_tensor": torch.zeros(REQUESTS, 1, dtype=torch.int32),
        "slot_mapping": torch.full([REQUESTS * (K + 1)], -1),
    }


def capture(builder, batch):
    from vllm.v1.attention.backend import AttentionCGSupport

    offer = builder.get_cudagraph_support(builder.vllm_config, builder.kv_cache_spec)
    if offer.value < AttentionCGSupport.UNIFORM_BATCH.value:
        return NOT_CAPTURED
    built = builder.build_for_cudagraph_capture(batch)
    return {
        "decodes": built.num_decodes,
        "tokens": built.num_decode_tokens,
        "prefills": built.num_prefills,
    }


def capture_in_worker(worker, backend):
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backend import CommonAttentionMetadata

    ((group,),) = worker.model_runner.attn_groups
    builder_class = resolve_name(backend).get_builder_cls()
    with set_current_vllm_config(config := worker.vllm_config):
        builder = builder_class(group.kv_cache_spec, group.layer_names, config, worker.device)
    return capture(builder, CommonAttentionMetadata(**verify_batch()))


def capture_on_host(folder, backends, env):
    target = targets.tiny("deepseek-v3")
    speculative_config = drafts.draft(folder, target, "mla-v3").speculative_config(K)

    def start_and_capture():
        llm = engines.start(target, speculative_config)
        return [llm.collective_rpc(capture_in_worker, args=(each,))[0] for each in backends]

    return isolated(start_and_capture, env=env)


def test_triton_backends_build_every_graph_that_they_offer(tmp_path):
    env = {"VLLM_ACCEL_ATTENTION_BACKEND": "ACCEL_MLA"}
    env["VLLM_ACCEL_DRAFT_ATTENTION_BACKEND"] = "ACCEL_MLA"

    ours, vllms = capture_on_host(tmp_path, [ACCEL_MLA, TRITON_MLA], env)

    assert ours == ALL_DECODE
    assert vllms == (ALL_DECODE if LINE >= "0.35" else NOT_CAPTURED)


@pytest.mark.skipif(LINE != "0.23", reason="Only 0.23 offers graphs that it cannot build.")
def test_triton_mla_fails_without_its_patch(tmp_path):
    env = {"VLLM_ACCEL_DISABLE_PATCHES": "triton-mla-graphs"}
    with pytest.raises(IsolatedError, match=r"max_query_len <= self\.reorder_batch_threshold"):
        capture_on_host(tmp_path, [TRITON_MLA], env)


@pytest.mark.skipif(LINE != "0.18", reason="Later builders need layers built on a card.")
def test_vllm_ascend_passes_the_decode_only_assertion(tmp_path):
    def capture_on_ascend():
        engines.inspect_models_in_process()
        config = cases.engine_config(cases.Case("mla", tokens=K), tmp_path)
        ascend_worker.start_worker(config)

        from vllm.config import set_current_vllm_config
        from vllm_ascend.attention.utils import AscendCommonAttentionMetadata
        from vllm_ascend.ops import rotary_embedding

        # The runner and the model's rotary layer set these up.
        rotary_embedding.set_cos_and_sin(config, REQUESTS, K + 1, torch.bfloat16, "cpu")
        rotary_embedding._cos_cache = rotary_embedding._sin_cache = torch.zeros(1, 64)

        with set_current_vllm_config(config):
            builder_class = cases.backend_of(config, "target").get_builder_cls()
            builder = builder_class(None, ["layer"], config, torch.device("cpu"))
        batch = verify_batch()
        positions = torch.zeros(batch["num_actual_tokens"])
        extras = {"seq_lens_cpu": batch["seq_lens"], "positions": positions}
        return capture(builder, AscendCommonAttentionMetadata(**batch, **extras))

    assert on_ascend(capture_on_ascend) == ALL_DECODE
