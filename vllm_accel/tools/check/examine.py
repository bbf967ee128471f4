"""Takes a target and a draft through start-up's own steps, and goes on past each problem."""

import json
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from vllm_accel import settings
from vllm_accel.checkpoint import (
    CheckpointError,
    NoWeights,
    Uninspectable,
    Unreachable,
    json_files,
    tensors,
)
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.checkpoint.sources import Source
from vllm_accel.platforms import own_backends
from vllm_accel.platforms.catalog import Device
from vllm_accel.platforms.detect import detect
from vllm_accel.spec_decode import config as eagle3_config
from vllm_accel.spec_decode.aux_layers import AuxLayerError
from vllm_accel.spec_decode.capture import targets
from vllm_accel.spec_decode.draft import Draft, start_up
from vllm_accel.spec_decode.draft.reader import PLAIN_LOAD_FORMATS
from vllm_accel.tools import serve_command
from vllm_accel.tools.check import backends, dry_run, footprint, patches, weights
from vllm_accel.tools.check.absent_card import AbsentCard
from vllm_accel.tools.check.report import Layers, Report
from vllm_accel.tools.serve_command import UsageError

DEFAULT_DRAFT_LENGTH = 3


def examine(
    target: str,
    draft: str,
    device: Device | None,
    flags: Sequence[str],
    variables: Mapping[str, str],
) -> Report:
    """`device` None means this machine. Raises UsageError and SettingError."""
    here = detect()
    absent = device if device and not (here and here.arch == device.arch) else None
    forced = {settings.MODE.name: "on"} | ({settings.PLATFORM.name: "auto"} if absent else {})
    settings.validate()
    mode = settings.MODE.value()
    with dry_run.variables(forced):
        check = _Check(target, draft, device, absent, flags)
        with dry_run.stage(absent):
            check.run()
    report = check.report
    if mode != "on":
        report.notes.append(f"{settings.MODE.name} is {mode}, but this is what `on` would do.")
    report.notes, report.problems = (
        list(dict.fromkeys(x)) for x in (report.notes, report.problems)
    )
    report.command = serve_command.serve_command(
        target, [*flags, *check.remedy], check.speculative, variables
    )
    return report


class _Check:
    def __init__(
        self,
        target: str,
        draft: str,
        device: Device | None,
        absent: Device | None,
        flags: Sequence[str],
    ) -> None:
        import vllm
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        self.device, self.absent, self.flags = device, absent, flags
        self.selector = AbsentCard(absent) if absent else backends.selector_here()
        if self.selector and absent:
            own_backends.offer_to_flag(self.selector.paths())
        self.arguments = serve_command.parse(target, flags)
        self.speculative = _speculative_config(self.arguments.speculative_config, draft)
        self.arguments.speculative_config = self.speculative
        shown = device or (self.selector.device if self.selector else None)
        self.report = Report(
            shown.name if shown else current_platform.device_name, vllm.__version__
        )
        self.remedy: list[str] = []
        self._source: Source | None = None
        self._tensors: dict[str, TensorInfo] | None = None

    def run(self) -> None:
        target_is_sound, draft = self._read_target(), self._read_draft()
        if not target_is_sound:
            return
        config = self._configure(draft)
        if config is None:
            return
        self._judge_the_target(config)
        if config.speculative_config:
            self._settle_layers(config)
            patches.list_needed(self.report, config.speculative_config, self._vendor())
        if self.selector and not config.model_config.is_attention_free:
            # In report mode, vllm-ascend's dropping of the flag is left to stand.
            config.attention_config.backend = config.attention_config.backend or self._flag()
            backends.choose(self.report, config, self.selector)
        self._estimate(config, draft)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self._record(error)

    def _record(self, error: CheckpointError) -> None:
        harmless = isinstance(error, Uninspectable) and not isinstance(
            error, Unreachable | NoWeights
        )
        if harmless:
            self.report.notes.append(f"{error} The tensors are not checked.")
        else:
            self.report.problems.append(str(error))

    def _read_target(self) -> bool:
        """Whether vLLM can be asked to read it."""
        given = self.arguments
        access = Access(given.revision, given.download_dir, given.hf_token)
        with self._reading():
            self._source = locate(given.model, access)
            if not given.hf_config_path:
                _expect_plain_config(self._source)
        if self.report.problems:
            return False
        if self._source and given.load_format.lower() in (*PLAIN_LOAD_FORMATS, "mistral"):
            with self._reading():
                self._tensors = tensors.read_headers(self._source)
        return True

    def _read_draft(self) -> Draft | None:
        with self._reading():
            draft = start_up.read_named_by(self.arguments, may_download=False)
            if draft and draft.uninspected:
                self._record(draft.uninspected)
            self.report.dialect = draft.dialect if draft else None
            return draft
        return None

    def _configure(self, draft: Draft | None) -> Any:
        """With the draft if vLLM can build that, so that the target's answers survive it."""
        refused = None
        if draft:
            try:
                return self._configure_with(draft)
            except Exception as error:  # vLLM's validators raise many kinds.
                refused = dry_run.refusal(error)
        try:
            alone = Namespace(**vars(self.arguments) | {"speculative_config": None})
            config = dry_run.engine_config(alone, self.absent)
        except Exception as error:
            self.report.problems.append(dry_run.refusal(error))
            return None
        if refused is not None:
            self.report.problems.append(refused)
        return config

    def _configure_with(self, draft: Draft) -> Any:
        model = dry_run.engine_args(self.arguments, self.absent).create_model_config()
        reviewed = start_up.review(draft, model)
        self.report.problems += reviewed.problems
        self.report.notes += reviewed.doubts
        if draft.corrections:
            overruled = ", ".join(draft.corrections)
            self.report.notes.append(f"The draft's tensors overrule its config: {overruled}.")
        window = draft.config.get("max_position_embeddings") if draft.dialect else None
        if window and window < model.max_model_len:
            self.report.notes.append(
                f"The draft was made for {window:,} tokens, and requests may have "
                f"{model.max_model_len:,}. Beyond its length, expect it to cost more than it saves."
            )
        with start_up.translating(reviewed):
            return dry_run.engine_config(self.arguments, self.absent)

    def _judge_the_target(self, config: Any) -> None:
        if config.speculative_config and not eagle3_config.uses_aux_states(
            config.speculative_config
        ):
            return
        architecture, refusals = config.model_config.architecture, []
        refusals.append(targets.refusal(architecture))
        if config.parallel_config.pipeline_parallel_size > 1:
            refusals.append(targets.pipeline_refusal(architecture, self._vendor() == "ascend"))
        self.report.problems += filter(None, refusals)

    def _settle_layers(self, config: Any) -> None:
        if not eagle3_config.uses_aux_states(config.speculative_config):
            self.report.aux_layers = Layers((), "it takes the target's final state", False)
            return
        try:
            layers = eagle3_config.resolve(config)
        except AuxLayerError as error:
            self.report.problems.append(str(error))
            return
        if eagle3_config.differs(config.speculative_config, layers):
            eagle3_config.settle(config.speculative_config, layers)
        self.report.aux_layers = Layers(layers.ids, layers.reason, layers.guessed)
        self.report.notes += filter(None, [layers.warning])

    def _estimate(self, config: Any, draft: Draft | None) -> None:
        model = config.model_config
        if self._tensors:
            loaded, basis = weights.from_headers(self._tensors, model), "tensor headers"
        else:
            loaded, basis = weights.from_config(self._source, model), "config"
        planned = footprint.deployment(config, loaded, draft.weight_bytes if draft else None)
        limit = footprint.budget(config, self.device, here=not self.absent)
        remedies = footprint.judge(self.report, planned, limit, basis)
        taken = {serve_command.flag_name(word) for word in self.flags}
        taken |= {"--tensor-parallel-size"} if "-tp" in taken else set()
        free = ([flag, str(value)] for flag, value in remedies.items() if flag not in taken)
        self.remedy = next(free, [])

    def _flag(self) -> Any:
        from vllm.config import AttentionConfig

        return AttentionConfig(backend=self.arguments.attention_backend).backend

    def _vendor(self) -> str | None:
        return self.selector.device.vendor if self.selector else None


def _speculative_config(given: dict[str, Any], draft: str) -> dict[str, Any]:
    ours = {"method": "eagle3", "model": draft}
    for key, value in ours.items():
        if given.get(key, value) != value:
            raise UsageError(f"the speculative config's {key} is {given[key]!r}, not {value!r}")
    return ours | {"num_speculative_tokens": DEFAULT_DRAFT_LENGTH} | given


def _expect_plain_config(source: Source) -> None:
    """No reader of ours stands between vLLM and the target's config."""
    json_files.read_config(source)
    with source.open(json_files.CONFIG) as stream:
        encoding = json.detect_encoding(stream.read(4))
    if encoding != "utf-8":
        raise CheckpointError(
            f"{source.where(json_files.CONFIG)} is saved as {encoding}, which transformers cannot "
            "read. Save it as UTF-8 without a BOM."
        )
