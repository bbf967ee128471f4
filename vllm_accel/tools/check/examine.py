"""Start-up's plan from a dry run, with what only `check` adds: the target's files, and memory."""

import codecs
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from unittest import mock

from vllm_accel import methods, releases, settings
from vllm_accel.checkpoint import CheckpointError, Uninspectable, json_files, tensors
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.attention import offer_to_flag
from vllm_accel.compat.configs import DraftArguments, Model
from vllm_accel.compat.version import vllm_version
from vllm_accel.findings import Finding, Severity, note, warning
from vllm_accel.methods.base import Pairing
from vllm_accel.methods.draft import unread
from vllm_accel.methods.reader import PLAIN_LOAD_FORMATS
from vllm_accel.plan.card import Card
from vllm_accel.plan.device import Device
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.tools import serve_command, speculative, variables
from vllm_accel.tools.check import footprint
from vllm_accel.tools.check.report import Report, Usable
from vllm_accel.tools.pasted import Command

if TYPE_CHECKING:
    from vllm.config import VllmConfig

TOKENS = ("HF_TOKEN", "MODELSCOPE_API_TOKEN")
# By the finding that says why.
UNCHECKED = {
    "target-tensors-unread": "that the target's weights are whole, and their exact size",
    "draft-tensors-unread": "the draft's tensors: their names, shapes and vocabulary map",
    "mtp-head-unchecked": "that the MTP head's tensors are there, and quantised as its config says",
    "quantization-unknown": "the size of the quantised weights",
}


@dataclass(frozen=True)
class Question:
    """What `check` is told beside the command."""

    draft: str | None = None
    device: Device | None = None
    """None means this machine."""
    memory_gib: float | None = None
    request_len: int | None = None


def examine(command: Command, question: Question, exported: Mapping[str, str]) -> Report:
    """`exported` are the shell's variables. Raises UsageError, SettingError and Refused."""
    here, device = catalog.detect(), question.device
    elsewhere = device if device and not (here and here.arch == device.arch) else None
    applied = variables.of_this_machine(command.variables)
    if elsewhere:
        exported, applied = (variables.for_a_card(v, elsewhere.vendor) for v in (exported, applied))
    applied |= {name: command.variables[name] for name in TOKENS if name in command.variables}
    with mock.patch.dict(os.environ, applied):
        settings.validate()
        mode = settings.MODE.value()
        os.environ[settings.MODE.name] = "on"
        os.environ.update({settings.PLATFORM.name: "auto"} if elsewhere else {})
        report = _report(command, question, elsewhere, {**exported, **command.variables})
    if mode != "on":
        as_if_on = f"{settings.MODE.name} is {mode}, but this report shows what mode on would do."
        report = replace(report, plan=report.plan.finding(note("mode-not-on", as_if_on)))
    if "accel" not in command.variables.get("VLLM_PLUGINS", "accel").split(","):
        unloaded = "VLLM_PLUGINS leaves out accel, so the server gets none of this. Add it."
        report = replace(report, plan=report.plan.finding(warning("plugin-left-out", unloaded)))
    return report


def _report(
    command: Command, question: Question, elsewhere: Device | None, assigned: Mapping[str, str]
) -> Report:
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    absent = catalog.absent_card(elsewhere) if elsewhere else None
    if absent and absent.backends:
        offer_to_flag(absent.backends.paths())
    command = serve_command.with_target(command)
    arguments = serve_command.parse(command.target, command.flags)
    with ExitStack() as folders:
        arguments.model = _as_folder(arguments.model, folders)
        draft = question.draft and _as_folder(question.draft, folders)
        drafting = arguments.speculative_config = speculative.config_of(arguments, draft)
        plan, estimate, config = _plan_and_estimate(arguments, question, absent)
        head, offered = None, tuple[Usable, ...]()
        if config and not drafting:
            from vllm_accel.tools.check import usable

            head = speculative.has_mtp_head(arguments, Model.from_config(config.model_config).depth)
            offered = tuple(usable.survey(arguments, config, absent, head))
    name = (question.device or catalog.current_card().device).name
    plan = replace(plan, device=name, vllm=vllm_version()).finding(*estimate.findings)
    if elsewhere and (advice := releases.downgrade_advice(elsewhere.vendor, vllm_version())):
        plan = plan.finding(note("vllm-too-new", advice))
    plan, unchecked = _with_configs_alone(plan)

    from_file = serve_command.from_config_file(command.flags)
    taken = {serve_command.flag_name(word) for word in (*command.flags, *from_file)}
    taken |= {"--tensor-parallel-size"} if "-tp" in taken else set()
    free = ([flag, str(value)] for flag, value in estimate.remedies.items() if flag not in taken)
    flags = [*command.flags, *(remedy := next(free, []))]
    if draft and question.draft:
        drafting = drafting | {"model": _as_named(question.draft)}
    target = command.target and _as_named(command.target)
    line = serve_command.serve_command(target, flags, drafting, assigned, from_file)
    capacity, added = estimate.capacity, " ".join(remedy)
    return Report(plan, estimate.memory, line, capacity, unchecked, offered, head, added)


def _is_a_config(name: str) -> bool:
    return name.lower().endswith(".json") and os.path.isfile(name)  # noqa: PTH113


def _as_folder(name: str, folders: ExitStack) -> str:
    """vLLM reads a config only from a folder, under its usual name."""
    if not _is_a_config(name) or Path(name).name == json_files.CONFIG:
        return _as_named(name)
    folder = folders.enter_context(TemporaryDirectory(prefix=f"{Path(name).stem}-"))
    Path(folder, json_files.CONFIG).symlink_to(Path(name).absolute())
    return folder


def _as_named(name: str) -> str:
    usual = _is_a_config(name) and Path(name).name == json_files.CONFIG
    return str(Path(name).parent) if usual else name


def _with_configs_alone(plan: Plan) -> tuple[Plan, tuple[str, ...]]:
    """Weights that are not here yet are no problem, but the user hears what that leaves open."""

    def is_open(finding: Finding) -> bool:
        certain = finding.severity is Severity.REFUSAL and not finding.unconfirmed
        return finding.id in UNCHECKED and not certain

    findings = (note(f.id, f.message) if is_open(f) else f for f in plan.findings)
    unchecked = dict.fromkeys(UNCHECKED[each.id] for each in plan.findings if is_open(each))
    return replace(plan, findings=tuple(findings)), tuple(unchecked)


def _plan_and_estimate(
    arguments: Namespace, question: Question, absent: Card | None
) -> tuple[Plan, footprint.Estimate, "VllmConfig | None"]:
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
        if config_is_read and isinstance(error, Uninspectable):
            findings.append(unread("target-tensors-unread", error))
        else:
            findings.append(finding := unread("target-unreadable", error))
            if not config_is_read and finding.severity is Severity.REFUSAL:
                plan = Plan().finding(finding, *_of_the_draft_alone(arguments))
                return plan, footprint.Estimate(), None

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
        return plan.finding(*_of_the_draft_alone(arguments)), footprint.Estimate(), None
    limit = footprint.budget(outcome.config, question.device, absent is None, question.memory_gib)
    estimate = footprint.estimate(
        outcome.config, source, headers, plan, limit, question.request_len, arguments.quantization
    )
    return plan, estimate, outcome.config


def _of_the_draft_alone(arguments: Namespace) -> Iterator[Finding]:
    """Start-up never reaches the draft of a target that it cannot read."""
    from vllm_accel.plan import reading

    named = DraftArguments.from_arguments(arguments)
    if named and methods.asked_for(named) is methods.EAGLE3:
        draft = reading.read_draft(named, serving=False)
        yield from methods.EAGLE3.plan_draft(Pairing(draft, None))[1]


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
