"""Our backends in the real engine, on the host, with their kernels in Triton's interpreter."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.methods.pairs import pair
from tests.methods.test_in_the_engine import assert_proposals_are_the_references
from tests.support import engines
from tests.support.drafts import draft
from tests.support.isolated import IsolatedError, isolated
from tests.support.line import LINE
from tests.support.targets import DEPTH, tiny

pytestmark = pytest.mark.slow

DRAFT_TOKENS, NEW_TOKENS = 2, 7
# The first is verified while the second is still being prefilled.
PROMPTS, TOKENS_A_STEP = (0, 1), 16
DRAFT_STYLES = {"ACCEL_VERIFY": ("llama", "llama"), "ACCEL_MLA": ("deepseek-v3", "mla-v2")}


def chosen(backend):
    return {"VLLM_ACCEL_ATTENTION_BACKEND": backend, "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND": backend}


def self_test_as_on_a_card():
    from vllm_accel.platforms.attention import common, self_test

    common.interpreting = lambda: False
    self_test._LONG_CONTEXT, self_test._BATCH_SIZES = 200, (2,)
    return self_test.self_test


def record_launches(module):
    """Returns a list that gets (the cache's address, the query lengths) for each launch."""
    launch, launches = module.verify_attention, []

    def recorded(query, layer, batch, *args, **kwargs):
        if layer.keys.element_size() > 1:  # Not the comparison below.
            launches.append((layer.keys.data_ptr(), batch.query_starts.diff().tolist()))
        launch(query, layer, batch, *args, **kwargs)

    module.verify_attention = recorded
    return launches


def compare_options_on_a_mixed_batch(module):
    """Returns a list that gets our error against TRITON_ATTN, with what the tiny model lacks."""
    from vllm_accel.kernels.verify.problems import relative_error

    forward, errors = module.AccelVerifyImpl.forward, []

    def compared(impl, layer, query, key, value, kv_cache, metadata, output, **scales):
        if metadata is not None and metadata.rest is not None and not errors:
            heads, size = impl.num_heads, impl.head_size
            sinks = torch.arange(float(heads))
            other = module.AccelVerifyImpl(
                heads, size, 0.3, impl.num_kv_heads, None, 4, "fp8", 2.0, sinks=sinks
            )
            cache = kv_cache.to(other.fp8_dtype).view(torch.uint8)
            scaled = SimpleNamespace(
                _k_scale=torch.tensor(0.5), _v_scale=torch.tensor(3.0), _q_scale_float=1.0
            )
            arguments = (other, scaled, query, key, value, cache, metadata)
            ours = forward(*arguments, torch.zeros_like(output))
            theirs = module.TritonAttentionImpl.forward(*arguments, torch.zeros_like(output))
            errors.append(relative_error(ours, theirs))
        return forward(impl, layer, query, key, value, kv_cache, metadata, output, **scales)

    module.AccelVerifyImpl.forward = compared
    return errors


def serve(backend, target, speculative_config):
    if backend == "ACCEL_MLA":
        from vllm_accel.platforms.attention import mla as module

        errors = []
    else:
        from vllm_accel.platforms.attention import verify as module

        errors = compare_options_on_a_mixed_batch(module)
    self_test = self_test_as_on_a_card()
    llm = engines.start(
        target, speculative_config, max_num_batched_tokens=TOKENS_A_STEP, disable_log_stats=False
    )
    launches = record_launches(module)
    answers = engines.greedy(llm, [target.prompts[index] for index in PROMPTS], NEW_TOKENS)
    counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return SimpleNamespace(
        answers=answers,
        launches=launches,
        option_errors=errors,
        shapes_tested=self_test.cache_info().currsize,
        verified=counters["vllm:spec_decode_num_drafts"],
        accepted=counters["vllm:spec_decode_num_accepted_tokens"],
    )


@pytest.fixture(scope="module", params=DRAFT_STYLES)
def run(request, tmp_path_factory):
    backend = request.param
    name, style = DRAFT_STYLES[backend]
    target = tiny(name)
    config = draft(tmp_path_factory.mktemp("draft"), target, style).speculative_config(DRAFT_TOKENS)
    result = isolated(serve, backend, target, config, env=chosen(backend))
    return SimpleNamespace(backend=backend, target=target, **vars(result))


@pytest.mark.every_line
def test_greedy_eagle3_output_equals_transformers(run):
    assert run.answers == [run.target.answers[index][:NEW_TOKENS] for index in PROMPTS]
    assert run.accepted > 0


@pytest.mark.every_line
def test_our_kernel_ran_every_verify_step_in_every_layer(run):
    verified = {}
    for cache, query_lens in run.launches:
        verified[cache] = verified.get(cache, 0) + query_lens.count(DRAFT_TOKENS + 1)
    assert len(verified) == DEPTH + 1  # The draft has one layer.
    assert min(verified.values()) >= run.verified > 0
    assert max(max(query_lens) for _, query_lens in run.launches) == DRAFT_TOKENS + 1


@pytest.mark.every_line
def test_layers_of_one_shape_share_a_self_test(run):
    assert run.shapes_tested == 1


@pytest.mark.every_line
def test_fp8_window_cap_and_sinks_mean_what_they_do_in_vllm(run):
    if run.backend == "ACCEL_MLA":
        pytest.skip("These are options of dense attention.")
    (error,) = run.option_errors
    assert error < 1e-4


def test_a_kernel_that_is_wrong_on_this_card_stops_start_up():
    def start(target):
        import triton.language as tl

        from vllm_accel.kernels.verify import programs

        self_test_as_on_a_card()
        programs.LOG2_E = tl.constexpr(1.0)
        engines.start(target)

    with pytest.raises(
        IsolatedError, match=r"ACCEL_VERIFY failed its self-test(.|\n)*choose TRITON_ATTN"
    ):
        isolated(start, tiny("llama"), env=chosen("ACCEL_VERIFY"))


def serve_blocks(tiny):
    from tests.methods.serving import serve
    from vllm_accel.platforms.attention import verify

    launch, causal = verify.verify_attention, []

    def recorded(query, layer, batch, *args):
        causal.append(batch.causal)
        launch(query, layer, batch, *args)

    verify.verify_attention = recorded
    return serve(tiny, tiny.speculative_config("dflash")), causal


@pytest.mark.every_line
@pytest.mark.skipif(LINE == "0.18", reason="It has no block drafts.")
def test_a_non_causal_draft_proposes_as_plain_torch():
    tiny = pair("dflash on Llama")
    for_the_draft = {"VLLM_ACCEL_DRAFT_ATTENTION_BACKEND": "ACCEL_VERIFY"}
    served, causal = isolated(serve_blocks, tiny, env=for_the_draft)
    assert served.answers == tiny.reference["answers"]
    assert_proposals_are_the_references(served, tiny.reference)
    assert set(causal) == {False}


def serve_with_understated_lengths(backend, target, config):
    """As under adaptive verification, where the host knows only the mean of the query lengths."""
    from vllm.v1.worker.gpu import attn_utils

    from vllm_accel.platforms.attention import mla, verify

    module = mla if backend == "ACCEL_MLA" else verify
    llm = engines.start(target, config)
    [groups] = llm.collective_rpc(lambda worker: worker.model_runner.attn_groups)
    engine_config = llm.llm_engine.vllm_config
    ragged = attn_utils.get_varlen_cudagraph_unsupported_backend
    obstacles = [
        attn_utils.get_query_lens_mismatch_unsupported_backend(groups),
        *(ragged(groups, engine_config, DRAFT_TOKENS + more) for more in (1, 2)),
    ]
    builder = groups[0][0].get_metadata_builder(0)
    kind, launch, bounds = type(builder), module.verify_attention, []
    build = kind.build

    def understated(self, common_prefix_len, common_attn_metadata, *args, **kwargs):
        if common_attn_metadata.max_query_len == DRAFT_TOKENS + 1:
            common_attn_metadata = replace(common_attn_metadata, max_query_len=1)
        return build(self, common_prefix_len, common_attn_metadata, *args, **kwargs)

    def recorded(query, layer, batch, *args, **kwargs):
        bounds.append((batch.max_query_len, int(batch.query_starts.diff().max())))
        launch(query, layer, batch, *args, **kwargs)

    kind.build, module.verify_attention = understated, recorded
    builder.vllm_config.speculative_config.enable_adaptive_verification = True
    return obstacles, bounds, engines.greedy(llm, target.prompts[:1], 4)


@pytest.mark.parametrize("backend", DRAFT_STYLES)
def test_adaptive_verification_may_lengthen_a_query_on_the_device(backend, tmp_path):
    name, style = DRAFT_STYLES[backend]
    target = tiny(name)
    config = draft(tmp_path, target, style).speculative_config(DRAFT_TOKENS)
    found = isolated(serve_with_understated_lengths, backend, target, config, env=chosen(backend))
    obstacles, bounds, answers = found
    assert obstacles[:2] == [None, None]
    assert obstacles[2][1] == DRAFT_TOKENS + 1
    assert all(bound >= longest for bound, longest in bounds)
    assert (DRAFT_TOKENS + 1, DRAFT_TOKENS + 1) in bounds
    assert answers == [target.answers[0][:4]]
