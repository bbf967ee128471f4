"""Start-up's plan from a dry run, with what only `check` adds: the target's files, and memory."""

import codecs
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from vllm_accel import methods, releases, settings
from vllm_accel.checkpoint import CheckpointError, Uninspectable, json_files, tensors
from vllm_accel.checkpoint.hubs import locate
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.configs import DraftArguments, Setup
from vllm_accel.compat.version import vllm_version
from vllm_accel.findings import Finding, Severity, note, warning
from vllm_accel.methods.base import Pairing
from vllm_accel.methods.draft import unread
from vllm_accel.methods.reader import PLAIN_LOAD_FORMATS
from vllm_accel.plan import reading, sampling
from vllm_accel.plan.card import Card
from vllm_accel.plan.device import Device
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.tools import serve_command, speculative, variables
from vllm_accel.tools.check import dry_run, footprint, stand_ins, usable
from vllm_accel.tools.check.report import Question, Report
from vllm_accel.tools.pasted import Command

TOKENS = ("HF_TOKEN", "MODELSCOPE_API_TOKEN")
MODELSCOPE = "VLLM_USE_MODELSCOPE"


def examine(command: Command, question: Question, exported: Mapping[str, str]) -> Report:
    """Check a command under its own variables and the shell's, which are `exported`.

    Raises UsageError, SettingError and Refused.
    """
    here, device = catalog.detect(), question.device
    elsewhere = device if device and not (here and here.arch == device.arch) else None
    applied = variables.of_this_machine(command.variables)
    if elsewhere:
        exported, applied = (variables.for_a_card(v, elsewhere.vendor) for v in (exported, applied))
    applied |= {name: command.variables[name] for name in TOKENS if name in command.variables}
    with mock.patch.dict(os.environ, applied):
        settings.validate()
        remarks = list(_remarks(command, elsewhere))
        if os.environ.get(MODELSCOPE, "").lower() in ("1", "true") and not find_spec("modelscope"):
            del os.environ[MODELSCOPE]  # vLLM could not even be imported.
            remarks.append(stand_ins.lacking("modelscope", card_is_absent=bool(elsewhere)))
        os.environ[settings.MODE.name] = "on"
        os.environ.update({settings.PLATFORM.name: "auto"} if elsewhere else {})
        command = replace(command, variables={**exported, **command.variables})
        return _report(command, question, elsewhere).finding(*remarks)


def _remarks(command: Command, elsewhere: Device | None) -> Iterator[Finding]:
    """Say where the server would not do what the report shows."""
    if command.left_out:
        unknown = (
            "The script is read and not run, so this report and its command leave out the "
            f"script's {', '.join(command.left_out)}."
        )
        yield note("script-not-run", unknown)
    if (mode := settings.MODE.value()) != "on":
        yield note("mode-not-on", f"{settings.MODE.name} is {mode}, but this is what on would do.")
    if "accel" not in command.variables.get("VLLM_PLUGINS", "accel").split(","):
        unloaded = "VLLM_PLUGINS leaves out accel, so the server would not load vllm-accel. Add it."
        yield warning("plugin-left-out", unloaded)
    if elsewhere and (advice := releases.downgrade_advice(elsewhere.vendor, vllm_version())):
        yield note("vllm-too-new", advice)


def _report(command: Command, question: Question, elsewhere: Device | None) -> Report:
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    absent = catalog.absent_card(elsewhere) if elsewhere else None
    if absent:
        stand_ins.offer_to_flags(absent)
    command = serve_command.with_target(command)
    arguments = serve_command.parse(command.target, command.flags)
    target = _folder_of(arguments.model)
    with ExitStack() as folders:
        arguments.model = _as_folder(target, folders)
        draft = question.draft and _as_folder(_folder_of(question.draft), folders)
        drafting = arguments.speculative_config = speculative.config_of(arguments, draft)
        report = _examined(arguments, question, absent)

    from_file = serve_command.from_config_file(command.flags)
    taken = {serve_command.flag_name(word) for word in (*command.flags, *from_file)}
    taken |= {"--tensor-parallel-size"} if "-tp" in taken else set()
    remedies = tuple(remedy for remedy in report.remedies if remedy[0] not in taken)
    flags = [*command.flags, *next(iter(remedies), ())]
    drafting = drafting | ({"model": _folder_of(question.draft)} if question.draft else {})
    line = serve_command.serve_command(target, flags, drafting, command.variables, from_file)
    device = question.device or catalog.current_card().device
    plan = replace(report.plan, device=device.name, vllm=vllm_version())
    return replace(report, plan=plan, command=line, remedies=remedies)


def _folder_of(name: str) -> str:
    return str(Path(name).parent) if Path(name).name == json_files.CONFIG else name


def _as_folder(name: str, folders: ExitStack) -> str:
    """Link a config of any name into a folder, since vLLM reads only a folder's config.json."""
    if not (name.lower().endswith(".json") and os.path.isfile(name)):  # noqa: PTH113
        return name
    folder = folders.enter_context(TemporaryDirectory(prefix=f"{Path(name).stem}-"))
    Path(folder, json_files.CONFIG).symlink_to(Path(name).absolute())
    return folder


def _examined(arguments: Namespace, question: Question, absent: Card | None) -> Report:
    source, headers, findings, config_is_read = None, {}, [], False
    try:
        source = locate(arguments.model, speculative.access(arguments))
        if not arguments.hf_config_path:
            _expect_plain_config(source)
            if absent and (unchecked := _only_the_vendor_knows(source, absent)):
                return Report(Plan()).finding(unchecked)
        config_is_read = True
        if arguments.load_format.lower() in (*PLAIN_LOAD_FORMATS, "mistral"):
            headers = tensors.read_headers(source)
    except CheckpointError as error:
        only_tensors = config_is_read and isinstance(error, Uninspectable)
        findings = [unread("target-tensors-unread" if only_tensors else "target-unreadable", error)]
        if not config_is_read and findings[0].severity is Severity.REFUSAL:
            return Report(Plan()).finding(*findings, *_draft_findings(arguments))

    outcome = _started(arguments, absent)
    report = Report(replace(outcome.plan, findings=(*findings, *outcome.plan.findings)))
    if (config := outcome.config) is None:
        return report.finding(*_draft_findings(arguments))
    if not arguments.speculative_config:
        depth = config.model_config.get_total_num_hidden_layers()
        has_head = speculative.has_mtp_head(arguments, depth)
        offers = tuple(usable.survey(arguments, config, absent, has_head))
        report = replace(report, methods=offers, mtp_head=has_head)
    limit = footprint.budget(config, question.device, absent is None, question.memory_gib)
    report = footprint.with_estimate(
        report, config, source, headers, limit, question.request_len, arguments.quantization
    )
    sums, card = report.memory, absent or catalog.current_card()
    room = (limit - (sums.weights_gib + sums.reserve_gib) * 2**30) if limit and sums else None
    requests, setup = config.scheduler_config.max_num_seqs, Setup.from_config(config)
    return report.finding(*sampling.advice(setup, card, requests, room))


def _started(arguments: Namespace, absent: Card | None) -> dry_run.Outcome:
    """Run start-up. If it fails, run it without speculation, so that the target is still judged."""
    first = dry_run.start(arguments, absent)
    if first.error is None:
        return first
    plain = dry_run.start(Namespace(**vars(arguments) | {"speculative_config": None}), absent)
    refusals = {f.id for f in first.plan.findings if f.severity is Severity.REFUSAL}
    error = plain.error or (None if "draft-unreadable" in refusals else first.error)
    plan = replace(first.plan, backends=first.plan.backends or plain.plan.backends)
    return replace(plain, plan=plan.finding(*plain.plan.findings, *filter(None, [error])))


def _draft_findings(arguments: Namespace) -> Iterator[Finding]:
    """Check the draft alone, which start-up never reaches if it cannot read the target."""
    named = DraftArguments.from_arguments(arguments)
    if named and methods.asked_for(named) is methods.EAGLE3:
        draft = reading.read_draft(named, serving=False)
        yield from methods.EAGLE3.plan_draft(Pairing(draft, None))[1]


def _only_the_vendor_knows(source: Source, absent: Card) -> Finding | None:
    named, own = json_files.read_config(source).get("architectures"), stand_ins.record_of(absent)
    if not (isinstance(named, list) and named and all(name in own.architectures for name in named)):
        return None
    unknown = (
        f"Only the vendor's package has {named[0]}, so vLLM cannot build this engine's config "
        "here. Run check on the server's machine."
    )
    return note("target-unchecked", unknown)


def _expect_plain_config(source: Source) -> None:
    """Refuse an encoding that vllm-accel reads and transformers does not."""
    json_files.read_config(source)
    with source.open(json_files.CONFIG) as stream:
        start = stream.read(4)
    if start.startswith(codecs.BOM_UTF8) or 0 in start:
        raise CheckpointError(
            f"{source.where(json_files.CONFIG)} is saved in an encoding that transformers cannot "
            "read. Save it as UTF-8 without a BOM."
        )
