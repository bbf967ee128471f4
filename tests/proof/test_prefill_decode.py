"""A prefill node and a decode node, each a real `vllm serve`, joined by NIXL over loopback."""

import json
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.methods.pairs import LENGTH, pair
from tests.patches.configs import STOCK
from tests.runtime.length.serving import AUTO, restless
from tests.support import drafts
from tests.support.cache import installed
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.server import serve
from tests.support.targets import NEW_TOKENS, tiny
from vllm_accel.runtime.length.controller import Controller

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(LINE < "0.35", reason="NIXL does not know the host's shape of cache."),
]
survey = pytest.mark.survey

FLAGS = (
    *("--served-model-name", "tiny", "--dtype", "float32", "--max-model-len", 128),
    *("--max-num-seqs", 4, "--max-num-batched-tokens", 32, "--kv-cache-memory-bytes", 16 << 20),
    *("--no-enable-prefix-caching", "--async-scheduling"),
)
LOOPBACK = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
ACCEPTED = "spec_decode_num_accepted_tokens_per_pos_total"


@contextmanager
def node(role, target, speculative, env):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(probe.getsockname()[1])}
    transfer = {"kv_connector": "NixlConnector", "kv_role": role}
    transfer["kv_connector_extra_config"] = {"num_threads": 0}
    flags = "--kv-transfer-config", json.dumps(transfer)
    flags += "--speculative-config", json.dumps(speculative)
    with serve(target.path, *FLAGS, *flags, env=LOOPBACK | port | env, forked=True) as one:
        yield one


def complete(server, prompt, tokens=NEW_TOKENS, transfer=None):
    more = {"return_token_ids": True, "kv_transfer_params": transfer}
    return server.client.completions.create(
        model="tiny", prompt=prompt, max_tokens=tokens, temperature=0, extra_body=more, timeout=120
    )


def through_both(prefill, decode, prompt):
    """Do a router's work, but hide all of the prompt from the decode node except its last token.

    It can then answer, and draft, only from the cache that it has received.
    """
    transfer = complete(prefill, prompt, 1, {"do_remote_decode": True}).kv_transfer_params
    return complete(decode, [0] * (len(prompt) - 1) + prompt[-1:], transfer=transfer)


def counters(server):
    """Return vLLM's counters, by name and by source or position."""
    counts = Counter()
    for family in text_string_to_metric_families(server.get("/metrics")):
        for name, labels, value, *_ in family.samples if family.type == "counter" else ():
            counts[name.removeprefix("vllm:"), labels.get("source", labels.get("position"))] += (
                value
            )
    return counts


def addresses(*servers):
    """Return the addresses at which the servers listen, and to which they are connected."""
    roots = [psutil.Process(server.pid) for server in servers]
    processes = [process for root in roots for process in (root, *root.children(recursive=True))]
    sockets = [one for process in processes for one in process.net_connections()]
    return {end.ip for one in sockets for end in (one.laddr, one.raddr) if end}


def apart_and_alone(nixl, target, prompts, speculative, prefill_env, decode_env):
    """Return the decode node's answers and counters, with the prefill node and then without it."""
    sys.path.insert(0, str(nixl))
    if AUTO.items() <= decode_env.items():
        Controller.choose = restless(range(LENGTH + 1))
    with (
        node("kv_producer", target, speculative, prefill_env) as prefill,
        node("kv_consumer", target, speculative, decode_env) as decode,
        ThreadPoolExecutor(4) as clients,
    ):
        runs = []
        for ask in (partial(through_both, prefill, decode), partial(complete, decode)):
            before = counters(decode)
            answers = [reply.choices[0].token_ids for reply in clients.map(ask, prompts)]
            runs.append((answers, counters(decode) - before))
        assert addresses(prefill, decode) == {"127.0.0.1"}
        assert "A part of vllm-accel has failed" not in prefill.log() + decode.log()
        assert ("Would follow this plan" in prefill.log()) == (prefill_env == STOCK)
        return runs


def served(target, prompts, answers, speculative, prefill_env=None, decode_env=None):
    """Check the tokens, and where the cache came from. Return the counters of both runs."""
    nixl = installed("nixl", Path(__file__).with_name("nixl.txt"))
    settings = speculative, prefill_env or {}, decode_env or {}
    runs = isolated(apart_and_alone, nixl, target, prompts, *settings)
    for (found, counts), source in zip(
        runs, ["external_kv_transfer", "local_compute"], strict=True
    ):
        assert found == answers
        assert counts["prompt_tokens_by_source_total", source] == sum(map(len, prompts))
    return [counts for _, counts in runs]


def accepted(counts):
    """By position. Drafts are not compared: vLLM counts a joining request's padding as one."""
    return [counts[ACCEPTED, str(position)] for position in range(LENGTH)]


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    """It has its layer ids where vLLM does not look, as many published drafts do."""
    nested = {"eagle_aux_hidden_state_layer_ids": list(drafts.DEFAULT_IDS)}
    return drafts.draft(tmp_path_factory.mktemp("draft"), tiny("llama"), eagle_config=nested)


def test_eagle3_accepts_as_on_one_node_although_the_prefill_node_is_stock(eagle3):
    target = tiny("llama")
    apart, alone = served(
        target, target.prompts, target.answers, eagle3.speculative_config(), STOCK
    )
    assert accepted(apart) == accepted(alone)
    assert min(accepted(apart)) > 0


@survey
@pytest.mark.parametrize(
    ("name", "method", "prefill_env"),
    [("mtp", "mtp", {}), ("mtp on GLM", "mtp", STOCK), ("dflash on Llama", "dflash", STOCK)],
)
def test_other_methods_accept_as_on_one_node(name, method, prefill_env):
    both = pair(name)
    texts = both.reference["prompts"], both.reference["answers"]
    apart, alone = served(both, *texts, both.speculative_config(method), prefill_env)
    assert accepted(apart) == accepted(alone)
    assert min(accepted(apart)) > 0


@survey
@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_the_decode_node_may_change_its_draft_length_at_every_step(method, eagle3):
    if method == "mtp":
        target = pair("mtp on GLM")
        prompts, answers = target.reference["prompts"], target.reference["answers"]
        speculative = target.speculative_config("mtp")
    else:
        target, speculative = tiny("llama"), eagle3.speculative_config()
        prompts, answers = target.prompts, target.answers
    features = AUTO | {"VLLM_ACCEL_DRAFT_LOOKUP": "on"}
    apart, _ = served(target, prompts * 5, answers * 5, speculative, STOCK, features)
    steps, tokens = (apart[f"spec_decode_num_{n}_total", None] for n in ("drafts", "draft_tokens"))
    assert steps < tokens < LENGTH * steps
    assert min(accepted(apart)) > 0
