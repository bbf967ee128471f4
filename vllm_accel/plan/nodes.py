"""Keeps a node that shares its KV cache in agreement with the others, which may lack this plugin.

NIXL's handshake compares the target's backend, and in later releases the draft's aux layer ids and
cache type. vllm-ascend's pools put the ids into their keys. Mooncake and MoRIIO compare none of
these, and copy the bytes that a backend has laid out.

A node cannot see the others, and a prefill node may be planned for another draft length or tuned
for another load. So a plan leaves vLLM's choice only where it must, and then says what to set.
"""

from collections.abc import Sequence
from dataclasses import replace

from vllm_accel import methods, settings
from vllm_accel.compat.configs import Setup
from vllm_accel.compat.version import Span
from vllm_accel.findings import note, warning
from vllm_accel.methods.aux_layers import default_ids
from vllm_accel.methods.block.config import SPECULATORS, SPECULATORS_IDS
from vllm_accel.methods.eagle.fields import IDS_KEY, is_mla
from vllm_accel.plan.facts import Facts
from vllm_accel.plan.plan import Plan
from vllm_accel.selection import ranking
from vllm_accel.selection.options import Binding, Options, RequestedBackend
from vllm_accel.selection.ranking import Choice

# Before, each model runner looked for a draft's ids in other places.
ONE_READING_OF_IDS = Span(began="0.35")
SHARES = "This node shares its KV cache"


def draft_in_agreement(plan: Plan, facts: Facts) -> Plan:
    """Leave the draft's config as vLLM alone would have it, or name what every node must set."""
    setup, speculation = facts.setup, facts.setup.speculation
    if speculation is None or not setup.shares_cache:
        return plan
    if plan.draft.cache_dtype:
        own_type = (
            f"{SHARES}, and the draft's has a type of its own. On every node, set "
            f'"kv_cache_dtype": "{plan.draft.cache_dtype}" in --speculative-config.'
        )
        plan = plan.finding(note("nodes-may-differ", own_type))
    method, fields, layers = methods.used_by(speculation), speculation.draft_fields, plan.aux_layers
    by_vllm = method.claims(fields).ids or default_ids(setup.target.depth)
    if layers and layers.ids == by_vllm and setup.release in ONE_READING_OF_IDS:
        plan = replace(plan, aux_layers=replace(layers, left_to_vllm=True))
    saved, _ = facts.draft_plan.draft.translation or (fields, None)
    ids = list((fields | plan.draft_fields).get(IDS_KEY) or ())
    if ids == list(saved.get(IDS_KEY) or ()):
        return plan
    renamed = method in methods.BLOCK and plan.draft.dialect == SPECULATORS
    other_ids = (
        f"{SHARES}, and a node without vllm-accel would read other aux layer ids, so the transfer "
        "may fail or the draft accept less. Give every node a draft whose config.json has "
        f'"{SPECULATORS_IDS if renamed else IDS_KEY}": {ids}.'
    )
    return plan.finding(note("nodes-may-differ", other_ids))


def backend_in_agreement(options: Options, flags: Sequence[str], setup: Setup) -> Choice:
    """Keep vLLM's backend, unless it has a fault or one of our variables names another.

    `flags` are the backends that vLLM's own flags name for this layer.
    """
    alone = ranking.choose(options)
    accepted = [backend.name for backend in options.candidates if not backend.rejections]
    names = [*flags, *(backend.name for backend in options.usable)]
    by_vllm = next((name for name in names if name in accepted), None)
    if by_vllm is None or alone.backend in (None, by_vllm):
        return alone
    setting = _naming(str(alone.backend), options.role, setup)
    last = RequestedBackend(by_vllm, "vLLM", Binding.INHERITED)
    kept = ranking.choose(replace(options, requested=(*options.requested, last)))
    if kept.backend == by_vllm:
        reason = f"nodes must agree, so vLLM's choice stays. For speed, on every node set {setting}"
        return replace(kept, reason=reason)
    differs = (
        f"{SHARES}, and its {options.role} uses {alone.backend} where vLLM alone would use "
        f"{by_vllm}. Between nodes that differ, the transfer may fail or give wrong output. "
        f"On every node, set {setting}."
    )
    return replace(alone, findings=(*alone.findings, warning("nodes-may-differ", differs)))


def _naming(backend: str, role: str, setup: Setup) -> str:
    """Say how to name a backend: in vLLM's own way, if a node without the plugin can then start."""
    own = '"attention_backend"'
    if role == "draft" and setup.heeds_draft_backend:
        return f'{own}: "{backend}" in --speculative-config'
    if role == "target" and not _flag_would_break_the_draft(setup):
        return f"--attention-backend {backend}"
    if setup.heeds_draft_backend:
        return f"--attention-backend {backend}, and the draft's {own} in --speculative-config"
    variable = settings.ATTENTION_BACKEND if role == "target" else settings.DRAFT_ATTENTION_BACKEND
    return f"{variable.name}={backend} and run vllm-accel"


def _flag_would_break_the_draft(setup: Setup) -> bool:
    """Tell whether vLLM hands --attention-backend on to a draft with another kind of attention."""
    speculation = setup.speculation
    if not (speculation and speculation.draft and setup.draft_inherits_backend):
        return False
    mla = speculation.draft.mla or is_mla(speculation.draft_fields)
    return mla != setup.target.mla and methods.used_by(speculation).inherits_backend(speculation)
