"""Report mode makes the plan that mode `on` applies, and the planner needs only its facts."""

import itertools
import json
import os
import random
from unittest import mock

import pytest

from tests.methods import deployments
from tests.methods.eagle import published, sparse
from tests.patches.configs import engine_config
from tests.simulated import cases
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import VOCABULARY, WIDTH, tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
VARIABLES = (
    {},
    {"VLLM_ACCEL_AUX_LAYERS": "7,1,3"},
    {"VLLM_ACCEL_DRAFT_LOOKUP": "on", "VLLM_ACCEL_DRAFT_WINDOW": "16"},
    {"VLLM_ACCEL_DRAFT_ATTENTION_BACKEND": "ACCEL_VERIFY"},
)


def with_output_ids(folder):
    published.plain(folder, {"target_layer_ids": [0, 2, 5]})


def block_draft(folder):
    shape = {"hidden_size": WIDTH, "vocab_size": VOCABULARY, "target_layer_ids": [1, 4]}
    config = deployments.DRAFTS["blocks"] | shape | {"dflash_config": {"mask_token_id": 3}}
    published.write(folder, config)
    tensors = deployments.block_tensors(config) | {"fc.weight": ("BF16", [WIDTH, 2 * WIDTH])}
    sparse.save(folder / "model.safetensors", tensors)


@pytest.fixture(scope="module")
def configurations(tmp_path_factory):
    """Every dialect, with its method named and not, under seeded variables and lengths."""
    writers = dict.fromkeys([*published.ALL, with_output_ids], "eagle3")
    writers |= {block_draft: "dflash"} if LINE != "0.18" else {}
    draw, result = random.Random(0), []
    for (write, method), named in itertools.product(writers.items(), (True, False)):
        made = write(folder := tmp_path_factory.mktemp("draft"))
        speculative = {"model": str(folder), "num_speculative_tokens": draw.randint(1, 4)}
        speculative |= {"method": method} if named else {}
        target = getattr(made, "target", "llama")
        result.append((write.__name__, target, speculative, draw.choice(VARIABLES)))
    return result


def plans(configurations):
    """For each configuration: the plan, the layers that it predicted, the log, and any error."""
    from vllm_accel.plan import planner

    plan_engine, results = planner.plan_engine, []

    def with_nothing_but_its_facts(facts):
        with mock.patch.object(os, "environ", None), mock.patch("io.open", None):
            plan = plan_engine(facts)
        results[-1] |= {"plan": plan, "layers": [offer.layer for offer in facts.offers.values()]}
        return plan

    planner.plan_engine = with_nothing_but_its_facts
    for _, target, speculative, variables in configurations:
        results.append({"plan": None, "layers": None, "error": None, "log": (log := [])})
        with cases.as_a_new_process(variables), cases.recording(log):
            try:
                engine_config(tiny(target), speculative)
            except Exception as error:
                results[-1]["error"] = str(error)
    return results


def test_both_modes_make_the_same_plan(configurations):
    applied, reported = (
        isolated(plans, configurations, env={"VLLM_ACCEL_MODE": mode}) for mode in ("on", "report")
    )
    compared = []
    for (name, _, speculative, _), on, report in zip(
        configurations, applied, reported, strict=True
    ):
        where = f"{name}: {json.dumps(speculative)}"
        assert not [line for line in on["log"] + report["log"] if "has failed" in line], where
        if on["error"] or report["plan"] is None:  # Stock vLLM cannot open some of these drafts.
            continue
        assert (report["plan"], report["layers"]) == (on["plan"], on["layers"]), where
        if report["error"] is None:
            heading = "Would follow this plan, but VLLM_ACCEL_MODE is report:"
            assert report["log"] == [x.replace("vllm-accel's plan:", heading) for x in on["log"]]
        compared.append((name, "method" in speculative, on["plan"].method))
    assert len(compared) > len(configurations) / 2
    assert {("with_output_ids", named, "eagle3") for named in (True, False)} <= set(compared)
