"""The backends that start-up would choose, by the selector that start-up would ask."""

import sys
from dataclasses import replace
from typing import Any

from vllm_accel.platforms import describe
from vllm_accel.platforms.ascend.limits import exceeded_limits
from vllm_accel.platforms.describe import Query
from vllm_accel.platforms.selector import Selector
from vllm_accel.selection.ranking import SelectionError
from vllm_accel.tools.check.report import Backend, Report

# A config does not say that its model has attention sinks.
WITH_SINKS = ("gpt_oss",)


def selector_here() -> Selector | None:
    """None on a platform that is not ours."""
    from vllm.platforms import current_platform

    found = getattr(sys.modules[type(current_platform).__module__], "selector", None)
    return found if isinstance(found, Selector) else None


def choose(report: Report, config: Any, selector: Selector) -> None:
    from vllm.config import set_current_vllm_config

    roles = ("target", "draft") if config.speculative_config else ("target",)
    queries = {role: _query(config, role) for role in roles}
    for role, query in queries.items():
        try:
            with set_current_vllm_config(config):
                choice = selector.choose(config, query)
        except SelectionError as error:
            report.problems.append(str(error))
            continue
        report.backends[role] = Backend(choice.backend, choice.reason, dict(choice.passed_over))
        report.notes += choice.warnings
    if selector.device.vendor == "ascend":
        target = report.backends.get("target")
        layers = {role: query.layer for role, query in queries.items()}
        engine = selector.engine(config)
        report.problems += exceeded_limits(engine, target.name if target else "", layers)


def _query(config: Any, role: str) -> Query:
    query, model = describe.expected_query(config, role), config.model_config
    if role == "draft":
        return query
    features = {
        "has_sink": model.hf_text_config.model_type in WITH_SINKS,
        "has_sliding_window": bool(model.get_sliding_window()),
    }
    known = {name: features[name] for name in features.keys() & query.shape._fields}
    return replace(query, shape=query.shape._replace(**known))
