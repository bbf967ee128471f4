"""`selftest`'s cases in traffic, for the tests of each simulated card."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.metadata import version

from tests.support.cache import built_once
from vllm_accel.tools.selftest import cases, checkpoints, serving

CASES = {case.name: case for case in cases.in_traffic(cards=2)}
LOOKUP = "VLLM_ACCEL_DRAFT_LOOKUP"
ALWAYS = ("chunked prompts", "prefix hits", "preemptions", "cancellations")


def root():
    recipe = inspect.getsource(checkpoints), version("transformers")
    return built_once("selftest", recipe, checkpoints.write_all)


def without_lookup(case):
    """These texts repeat so much that copies replace most proposals, and hide a draft's faults."""
    return replace(case, variables={k: v for k, v in case.variables.items() if k != LOOKUP})


@dataclass
class Card:
    """`call(function, *args, env)` runs a function in a new process on that card."""

    call: Callable
    flags: tuple[str, ...] = ()
    env: dict = field(default_factory=dict)
    rounded_steps: int = 0
    """In how many steps rounding may change what is accepted."""
    counts_graphs: bool = True
    _baselines: dict = field(default_factory=dict)

    def serve(self, case, plant=None):
        """`plant` is called first, in the process from which the engine's are forked."""
        env = self.env | case.variables
        return self.call(_serve, case, root(), self.flags, plant, env=env)

    def baseline(self, case):
        if case.baseline.name not in self._baselines:
            self._baselines[case.baseline.name] = self.serve(case.baseline)
        return self._baselines[case.baseline.name]

    def judge(self, case, served):
        return serving.judge(case, served, root(), self.baseline(case))

    def assert_serves_rightly(self, case, plant=None):
        """Hold the case to more than `selftest` can on a card whose rounding is unknown."""
        result = self.judge(case, served := self.serve(case, plant))
        print(result)
        assert result.result == "passed", result.detail
        features = served.plan.features
        differing, steps = serving.differing_steps(served, self.baseline(case), features)
        assert differing <= self.rounded_steps, result.detail
        assert steps >= 15, result.detail
        assert features.lookup == (LOOKUP in case.variables)
        assert bool(features.window) == (case.method != "dflash" and "mla" not in case.target)
        graphs = "piecewise" if "piecewise" in case.name else "full"
        expected = [
            *ALWAYS,
            *[f"steps in {graphs} graphs"] * (self.counts_graphs and not case.eager),
        ]
        expected += ["steps beside an idle rank"] * (case.data_parallel > 1)
        assert [event for event in expected if not served.events[event]] == [], result.detail
        return served


def _serve(case, folder, flags, plant):
    if plant:
        plant()
    return serving.serve(case, folder, flags)
