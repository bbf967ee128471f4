"""A pasted command, a --config file, a target alone and configs alone; and capacity."""

import json
import shlex

import pytest

from tests.methods.eagle import published, sparse
from tests.methods.pairs import pair
from tests.support import drafts, engines
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import tiny
from tests.tools.check.models import LLAMA_8B, draft_for
from tests.tools.check.running import check

pytestmark = pytest.mark.slow
MI300X = ("--device", "mi300x")
LAPTOP = {"OMP_NUM_THREADS": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ACCEL_PLATFORM": "host"}
BAD_YAML = {
    "a: [1\nb: 2": "line 2",
    "": "lines of 'flag: value'",
    "- port": "lines of 'flag: value'",
    "1: 2": "lines of 'flag: value'",
    "model: m\nno-such-flag: 1": "--no-such-flag",
    "port: 1": "model",
}


def cases(root):
    target = str(sparse.target(root / "8b", LLAMA_8B))
    draft = str(sparse.draft(root / "draft", draft_for(LLAMA_8B)))
    drafting = {"method": "eagle3", "model": draft, "num_speculative_tokens": 2}
    serve = ["vllm", "serve", target, "--speculative-config", json.dumps(drafting)]
    secrets = ["--api-key", "s3cret-key", "--hf-token=s3cret-token"]
    words = ["VLLM_ROCM_USE_AITER=1", "HF_TOKEN=s3cret-variable", "MINE=a b", *serve, *secrets]

    def with_file(text, *more):
        (root / "serve.yaml").write_text(text, "utf-8-sig", newline="\r\n")
        return check("vllm", None, "serve", *more, "--config", str(root / "serve.yaml"), *MI300X)

    published.write(root / "bare", LLAMA_8B)
    (root / "eagle.json").write_text(json.dumps(draft_for(LLAMA_8B)))
    (root / "narrow.json").write_text(json.dumps(draft_for(LLAMA_8B, hidden_size=2048)))
    in_file = f"model: {target}\napi-key: s3cret-file\nspeculative-config: {json.dumps(drafting)}"
    found = {
        "words": check(words[0], None, *words[1:], *MI300X, env=LAPTOP),
        "string": check(f"VLLM_ROCM_USE_AITER=1 {shlex.join(serve)}", None, *MI300X),
        "text": check(words[0], None, *words[1:], *MI300X, text=True),
        "refused": check(target, draft, *secrets, "--port", "s3cret-key"),
        "no plugin": check("VLLM_PLUGINS=ascend", None, *serve, *MI300X),
        "file": with_file(in_file),
        "alone": check(target, None, *MI300X),
        "alone, as text": check(target, None, "--device", "910b", text=True),
        "configs": check(root / "bare/config.json", root / "eagle.json", *MI300X),
        "unfit configs": check(root / "bare", root / "narrow.json", *MI300X),
        "small card": check(target, draft, *MI300X, "--device-memory=24GiB", "--request-len=1000"),
    }
    if LINE >= "0.35":
        found["head"] = check(pair("mtp").path, None, "--max-model-len", "64")
    return found | {text: with_file(text) for text in BAD_YAML}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return isolated(cases, tmp_path_factory.mktemp("operators"))


@pytest.mark.every_line
def test_a_pasted_command_is_checked_under_its_own_variables(found):
    for each in (found["words"], found["string"]):
        assert (each.status, each.method) == (0, "eagle3")
        assert each.backends["target"]["name"] == "ROCM_AITER_FA"
    start = """VLLM_ROCM_USE_AITER=1 HF_TOKEN="${HF_TOKEN:?}" MINE="${MINE:?}" vllm serve """
    assert start in found["words"].command
    assert [name for name in LAPTOP if name in found["words"].command] == []
    assert "plugin-left-out" in [each["id"] for each in found["no plugin"].findings]


def test_no_secret_is_printed(found):
    assert [name for name, each in found.items() if "s3cret" in each.out + each.err] == []
    assert '--api-key "${API_KEY:?}"' in found["text"].out
    assert found["refused"].status == 2


@pytest.mark.every_line
def test_a_config_file_may_hold_the_model_and_the_draft(found):
    assert (found["file"].status, found["file"].method) == (0, "eagle3")
    assert "8b --config " in found["file"].command


@pytest.mark.every_line
@pytest.mark.parametrize("text", BAD_YAML)
def test_a_bad_config_file_gets_one_line(found, text):
    assert found[text].status == 2
    assert BAD_YAML[text] in found[text].err.splitlines()[-1]


@pytest.mark.every_line
def test_a_target_alone_gets_its_methods_and_their_backends(found):
    alone = found["alone"]
    usable = {each["method"]: each["backend"] for each in alone.methods if each["usable"]}
    assert (alone.status, alone.mtp_head, "speculative" in alone.command) == (0, False, False)
    assert usable["eagle3"] == "TRITON_ATTN"
    assert {"ngram", "eagle", "draft_model"} < usable.keys()
    offered = [name in usable for name in ("mtp", "dflash", "dspark")]
    assert offered == [False, LINE != "0.18", LINE >= "0.35"]
    assert "eagle3: yes, with the target on ASCEND." in found["alone, as text"].out


def test_an_mtp_head_is_found(found):
    [mtp] = (each for each in found["head"].methods if each["method"] == "mtp")
    assert (found["head"].mtp_head, mtp["usable"], mtp["backend"]) == (True, True, "HOST_MLA")


@pytest.mark.every_line
def test_configs_alone_are_checked_as_far_as_they_go(found):
    bare, whole = found["configs"], found["small card"]
    assert (bare.status, bare.aux_layers, len(bare.unchecked)) == (0, whole.aux_layers, 2)
    assert (bare.memory["basis"], whole.unchecked) == ("config", [])
    assert found["unfit configs"].status == 1


def test_capacity_follows_the_stated_memory(found):
    """Llama 3 8B has 8.03e9 parameters, and this draft 4.25e8. A token takes 4 KiB in a layer."""
    capacity, free = found["small card"].capacity, 22 * 2**30 - 2 * 8.03e9
    assert capacity["kv_cache_tokens_without_draft"] == pytest.approx(free / 32 / 4096, rel=0.01)
    assert capacity["kv_cache_tokens"] == pytest.approx((free - 8.5e8) / 33 / 4096, rel=0.01)
    assert capacity["requests"] == capacity["kv_cache_tokens"] // 1000


def as_vllm_counts(target, config, length, cache_bytes):
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    sizes = {"max_model_len": length, "kv_cache_memory_bytes": cache_bytes, "block_size": 64}
    llm = engines.start(target, config, **sizes)
    cache = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config
    return get_max_concurrency_for_kv_cache_config(llm.llm_engine.vllm_config, cache)


@pytest.mark.parametrize("hybrid", [False, True])
def test_capacity_is_the_real_engines(tmp_path, hybrid):
    target = pair("mtp on Qwen3.5") if hybrid else tiny("llama")
    drafting = target.speculative_config("mtp") if hybrid else None
    drafting = drafting or drafts.draft(tmp_path, target).speculative_config()
    flags = "--dtype=float32", "--max-model-len=256", f"--kv-cache-memory-bytes={16 << 20}"
    flags += ("--block-size=64",)
    capacity = isolated(check, target.path, None, *flags, "-sc", json.dumps(drafting)).capacity
    real = isolated(as_vllm_counts, target, drafting, 256, 16 << 20)
    assert capacity["kv_cache_tokens"] / 256 == pytest.approx(real, rel=0.02)
    assert bool(capacity["state_mib"]) == hybrid
