"""The planner's inputs as plain data, with no vLLM behind them."""

from dataclasses import replace

from packaging.version import Version

from vllm_accel.compat.configs import Model, Parallel, Setup, Speculation
from vllm_accel.plan.facts import Facts

_LLAMA = Model(
    name="llama",
    architecture="LlamaForCausalLM",
    depth=32,
    hidden_size=4096,
    intermediate_size=14336,
    vocab_size=128256,
    heads=32,
    kv_heads=8,
    head_size=128,
    experts=0,
    dtype="bfloat16",
    quantization=None,
    mla=False,
    window=None,
    attention_free=False,
    may_bring_backends=False,
    max_length=8192,
    trust_remote_code=False,
    fields={},
    text_fields={"model_type": "llama"},
)


def model(architecture="LlamaForCausalLM", **changes):
    return replace(_LLAMA, architecture=architecture, **changes)


def speculation(target=_LLAMA, **changes):
    draft = model("Eagle3LlamaForCausalLM", depth=1)
    return replace(
        Speculation("eagle3", 3, target, draft, Parallel(), None, None, False), **changes
    )


def setup(speculation, **changes):
    plain = Setup(
        target=speculation.target,
        speculation=speculation,
        parallel=speculation.parallel,
        backend=None,
        draft_inherits_backend=False,
        cache_dtype="auto",
        block_size=None,
        kv_connector=False,
        hybrid_cache=True,
        full_graphs=False,
        release=Version("0.35.0"),
    )
    return replace(plain, **changes)


def facts(speculation, card, **changes):
    return Facts(setup(speculation), card, vllm="0.35.0", **changes)
