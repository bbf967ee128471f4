"""Start-up's plan from a dry run, with what only `check` adds: the target's files, and memory."""

import codecs
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from unittest import mock

from vllm_accel import settings
from vllm_accel.checkpoint import CheckpointError, json_files, tensors
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.attention import offer_to_flag
from vllm_accel.compat.configs import DraftArguments, Fields
from vllm_accel.compat.version import vllm_version
from vllm_accel.findings import Finding, Severity, note
from vllm_accel.platforms import catalog
from vllm_accel.spec_decode import methods
from vllm_accel.spec_decode.draft.reader import PLAIN_LOAD_FORMATS
from vllm_accel.startup import stages
from vllm_accel.startup.card import Card
from vllm_accel.startup.device import Device
from vllm_accel.startup.plan import Plan
from vllm_accel.tools import serve_command, speculative
from vllm_accel.tools.check import footprint
from vllm_accel.tools.check.report import Report
from vllm_accel.tools.serve_command import UsageError


def examine(
    target: str,
    draft: str | None,
    device: Device | None,
    flags: Sequence[str],
    variables: Mapping[str, str],
) -> Report:
    """`device` None means this machine. Raises UsageError, SettingError and Refused."""
    here = catalog.detect()
    elsewhere = device if device and not (here and here.arch == device.arch) else None
    settings.validate()
    mode = settings.MODE.value()
    forced = {settings.MODE.name: "on"} | ({settings.PLATFORM.name: "auto"} if elsewhere else {})
    with mock.patch.dict(os.environ, forced):
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        absent = catalog.absent_card(elsewhere) if elsewhere else None
        if absent and absent.backends:
            offer_to_flag(absent.backends.paths())
        arguments = serve_command.parse(target, flags)
        drafting = arguments.speculative_config = _speculative_config(arguments, draft)
        plan, estimate = _plan_and_estimate(arguments, device, absent)
        name = (device or catalog.current_card().device).name
    plan = replace(plan, device=name, vllm=vllm_version()).finding(*estimate.findings)
    if mode != "on":
        as_if_on = f"{settings.MODE.name} is {mode}, but this is what `on` would do."
        plan = plan.finding(note("mode-not-on", as_if_on))
    taken = {serve_command.flag_name(word) for word in flags}
    taken |= {"--tensor-parallel-size"} if "-tp" in taken else set()
    free = ([flag, str(value)] for flag, value in estimate.remedies.items() if flag not in taken)
    command = serve_command.serve_command(target, [*flags, *next(free, [])], drafting, variables)
    return Report(plan, estimate.memory, command)


def _plan_and_estimate(
    arguments: Namespace, device: Device | None, absent: Card | None
) -> tuple[Plan, footprint.Estimate]:
    from vllm_accel.tools.check import dry_run

    source: Source | None = None
    headers: dict[str, TensorInfo] = {}
    findings, config_is_read = [], False
    try:
        access = Access(arguments.revision, arguments.download_dir, arguments.hf_token)
        source = locate(arguments.model, access)
        if not arguments.hf_config_path:
            _expect_plain_config(source)
        config_is_read = True
        if arguments.load_format.lower() in (*PLAIN_LOAD_FORMATS, "mistral"):
            headers = tensors.read_headers(source)
    except CheckpointError as error:
        findings.append(finding := stages.unread("target-unreadable", error))
        if not config_is_read and finding.severity is Severity.REFUSAL:
            return Plan().finding(finding, *_of_the_draft_alone(arguments)), footprint.Estimate()

    outcome = dry_run.start(arguments, absent)
    plan = outcome.plan
    if outcome.error:  # Without the draft, so that the target's answers survive it.
        refused = outcome.error
        outcome = dry_run.start(Namespace(**vars(arguments) | {"speculative_config": None}), absent)
        explained = any(
            each.id == "draft-unreadable" and each.severity is Severity.REFUSAL
            for each in plan.findings
        )
        errors = filter(None, [outcome.error or (None if explained else refused)])
        plan = replace(plan, backends=outcome.plan.backends).finding(
            *outcome.plan.findings, *errors
        )
    plan = replace(plan, findings=(*findings, *plan.findings))
    if outcome.config is None:
        return plan.finding(*_of_the_draft_alone(arguments)), footprint.Estimate()
    limit = footprint.budget(outcome.config, device, here=absent is None)
    return plan, footprint.estimate(outcome.config, source, headers, plan, limit)


def _of_the_draft_alone(arguments: Namespace) -> Iterator[Finding]:
    """Start-up never reaches the draft of a target that it cannot read."""
    from vllm_accel.startup import seams

    named = DraftArguments.of(arguments)
    if named and methods.asked_for(named).has_eagle3_draft:
        found = seams.read_draft(named, serving=False)
        yield from stages.draft(Plan(), found, None, ()).findings


def _speculative_config(arguments: Namespace, draft: str | None) -> Fields:
    given = arguments.speculative_config
    if draft is not None and given.get("model", draft) != draft:
        raise UsageError(f"the speculative config's model is {given['model']!r}, not {draft!r}")
    if draft is None and not given.keys() & {"method", "model", "subfolder"}:
        raise UsageError(
            "name a draft with --draft, or a method, as in "
            """--speculative-config '{"method": "mtp"}'"""
        )
    config, length = speculative.completed(arguments, draft)
    return config | {"num_speculative_tokens": length} | given


def _expect_plain_config(source: Source) -> None:
    """No reader of ours stands between vLLM and the target's config."""
    json_files.read_config(source)
    with source.open(json_files.CONFIG) as stream:
        start = stream.read(4)
    if start.startswith(codecs.BOM_UTF8) or 0 in start:
        raise CheckpointError(
            f"{source.where(json_files.CONFIG)} is saved in an encoding that transformers cannot "
            "read. Save it as UTF-8 without a BOM."
        )
