"""Reads the text of /metrics."""

from prometheus_client.parser import text_string_to_metric_families


def samples_of(metrics, name):
    families = text_string_to_metric_families(metrics)
    return [each for family in families for each in family.samples if each.name == name]


def total(metrics, name, **labels):
    samples = samples_of(metrics, f"vllm:{name}")
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def verdict_in(metrics):
    samples = samples_of(metrics, "vllm:accel_draft_verdict")
    return [each.labels["verdict"] for each in samples if each.value]


def break_even_in(metrics):
    """By basis, without those that no longer hold."""
    samples = samples_of(metrics, "vllm:accel_break_even")
    return {each.labels["basis"]: each.value for each in samples if each.value > 0}
