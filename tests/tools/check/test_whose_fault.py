"""A fault of ours, an import that this machine lacks and a refusal of vLLM's are told apart."""

import json

import pytest

from tests.methods.eagle import sparse
from tests.support.isolated import isolated
from tests.tools.check.models import LLAMA_8B
from tests.tools.check.running import check

pytestmark = pytest.mark.slow
MI300X = ("--device", "mi300x")
NGRAM = ("--speculative-config", '{"method": "ngram", "prompt_lookup_max": 3}')
SECRETS = [
    *("PGPASSWORD=s3cret-1", "REDIS_PASS=s3cret-2", "hf_token=s3cret-3"),
    "AZURE_STORAGE_CONNECTION_STRING=AccountName=me;AccountKey=s3cret-4",
    *("HF_HUB_DISABLE_IMPLICIT_TOKEN=true", "vllm", "serve", "--allow-credentials"),
]
IN_FLAGS = (
    *("--additional-config", '{"password": 7373737, "sasl.password": "s3cret-5"}'),
    *("--otlp-traces-endpoint", "http://127.0.0.1/m?sig=s3cret-6"),
)


def connector(name, **more):
    config = {"kv_connector": name, "kv_role": "kv_consumer", **more}
    return "--kv-transfer-config", json.dumps(config)


def cases(target):
    from vllm_accel.plan import planner

    elsewhere = connector("Mine", kv_connector_module_path="a_module_of_the_server")
    pasted = (SECRETS[0], None, *SECRETS[1:], target, *IN_FLAGS, *MI300X)
    reports = {
        "refused": check(target, None, *MI300X, *NGRAM, "-tp", "3"),
        "no such connector": check(target, None, *MI300X, *NGRAM, *connector("Mine")),
        "missing elsewhere": check(target, None, *MI300X, *NGRAM, *elsewhere),
        "missing here": check(target, None, *NGRAM, *elsewhere),
        "secrets": check(*pasted, *NGRAM, text=True),
        "repeated": check(*pasted, "--hf-overrides", '{"num_attention_heads": "s3cret-7"}'),
    }
    planner.attention_backends = lambda *_: 1 / 0
    return reports | {"fault": check(target, None, *MI300X, *NGRAM)}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return isolated(cases, sparse.target(tmp_path_factory.mktemp("faults") / "8b", LLAMA_8B))


@pytest.mark.parametrize(
    ("case", "finding"),
    [
        ("refused", "vllm-refuses"),
        ("no such connector", "vllm-refuses"),
        ("missing here", "import-missing"),
        ("fault", "plugin-fault"),
    ],
)
def test_a_problem_names_who_is_at_fault(reports, case, finding):
    refusals = {f["id"] for f in reports[case].findings if f["severity"] == "refusal"}
    assert (reports[case].status, refusals - {"memory-short"}) == (1, {finding})


def test_an_import_that_only_the_server_needs_leaves_a_whole_plan(reports):
    report = reports["missing elsewhere"]
    assert (report.status, report.method, report.memory["fits"]) == (0, "ngram", True)
    assert report.backends["target"]["name"]
    assert report.unchecked == ["what depends on a module that this machine lacks"]
    assert any("a_module_of_the_server" in note for note in report.notes)


def test_a_connector_of_vllm_ascend_leaves_a_whole_plan(tmp_path):
    flags = "--device", "a3", *NGRAM, *connector("MooncakeConnectorV1")
    report = isolated(check, sparse.target(tmp_path, LLAMA_8B), None, *flags)
    assert (report.problems, report.memory["fits"], len(report.unchecked)) == ([], True, 1)


def test_secrets_are_left_out_and_the_rest_is_not(reports):
    for report in (reports["secrets"], reports["repeated"]):
        assert [s for s in ("s3cret", "7373737") if s in report.out + report.err] == []
    *_, verdict, command = reports["secrets"].out.splitlines()
    assert "export PGPASSWORD, REDIS_PASS, hf_token, AZURE" in verdict
    assert "HF_HUB_DISABLE_IMPLICIT_TOKEN=true vllm serve /" in command
    assert "***" not in reports["secrets"].out
    assert reports["repeated"].status == 1
