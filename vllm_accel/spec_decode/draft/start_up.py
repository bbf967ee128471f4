"""Puts the reader between vLLM's arguments and the draft's config.json."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_accel import settings
from vllm_accel.checkpoint import CheckpointError, Uninspectable, json_files
from vllm_accel.checkpoint.hubs import Access
from vllm_accel.log import get_logger
from vllm_accel.spec_decode.draft import fit
from vllm_accel.spec_decode.draft.description import Draft
from vllm_accel.spec_decode.draft.reader import PLAIN_LOAD_FORMATS, read

logger = get_logger(__name__)


@dataclass(frozen=True)
class Review:
    draft: Draft
    findings: list[fit.Finding]
    config: dict[str, Any] | None
    """For vLLM to read in place of the draft's config.json. None leaves that as it is."""

    @property
    def problems(self) -> list[str]:
        return [each.text for each in self.findings if isinstance(each, fit.Problem)]

    @property
    def doubts(self) -> list[str]:
        return [each.text for each in self.findings if isinstance(each, fit.Doubt)]


_being_configured: ContextVar[Review | None] = ContextVar("draft", default=None)


def read_named_by(engine_args: Any, may_download: bool) -> Draft | None:
    """The Eagle3 draft of these EngineArgs, if they have one. Raises CheckpointError."""
    given = engine_args.speculative_config or {}
    speculative = {key.replace("-", "_"): value for key, value in given.items()}
    name = speculative.get("model") or getattr(engine_args, "spec_model", None)
    method = speculative.get("method") or getattr(engine_args, "spec_method", None)
    if not isinstance(name, str) or (method or _method_by_name(name)) != "eagle3":
        return None
    own = speculative.get("draft_load_config")
    loading = own if isinstance(own, dict) else vars(own or engine_args)
    load_format = str(loading.get("load_format", "auto")).lower()
    access = Access(
        speculative.get("revision"),
        loading.get("download_dir"),
        may_download=may_download and load_format in PLAIN_LOAD_FORMATS,
    )
    return read(name, access, load_format)


def review(draft: Draft, target_model_config: Any) -> Review:
    from vllm import ModelRegistry

    model = target_model_config
    streams = getattr(model.hf_text_config, "hc_mult", None) or 1
    target = fit.Target(model.get_hidden_size(), model.get_vocab_size(), streams)
    if draft.dialect is None or not target.hidden_size:
        return Review(draft, [], None)
    found = fit.findings(draft, target, ModelRegistry.get_supported_archs())
    return Review(draft, found, fit.config_for_vllm(draft, target))


@contextmanager
def translating(reviewed: Review | None) -> Iterator[None]:
    """While in here, transformers finds the reviewed config in the draft's config.json."""
    token = _being_configured.set(reviewed)
    try:
        yield
    finally:
        _being_configured.reset(token)


def create_speculative_config(
    create: Callable[..., Any],
    engine_args: Any,
    target_model_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands around vLLM's method of that name."""
    proceed = functools.partial(create, engine_args, target_model_config, *args, **kwargs)
    if _being_configured.get():  # `vllm-accel check` has made the review, and reports it itself.
        return proceed()
    only_report = settings.MODE.value() == "report"
    reviewed = None
    try:
        if draft := read_named_by(engine_args, may_download=not only_report):
            reviewed = review(draft, target_model_config)
            _announce(reviewed, only_report)
            if reviewed.problems:
                raise CheckpointError("\n".join(reviewed.problems))
    except Uninspectable as error:
        logger.info("The draft is not checked. %s", error)
    except CheckpointError as error:
        if not only_report:
            raise
        logger.warning("Would refuse to start: %s", error)
    except Exception:  # A fault of ours must not stop a start that would have worked.
        logger.warning("The draft is not checked, because reading it failed.", exc_info=True)
    with translating(None if only_report else reviewed):
        return proceed()


def dict_from_json_file(parse: Callable[..., Any], cls: type, json_file: Any) -> Any:
    """Stands around transformers' method. The content tells which file is the draft's."""
    reviewed, file = _being_configured.get(), Path(json_file)
    if reviewed and reviewed.config is not None:
        try:
            saved = json_files.parse_object(file.name, file.read_bytes())
        except CheckpointError:
            saved = None
        if saved == reviewed.draft.saved:
            return copy.deepcopy(reviewed.config)
    return parse(cls, json_file)


def _method_by_name(name: str) -> str | None:
    """As vLLM guesses when no method is given."""
    return "eagle3" if "eagle3" in name.lower() and "eagle-" not in name.lower() else None


def _announce(reviewed: Review, only_report: bool) -> None:
    draft = reviewed.draft
    if isinstance(draft.uninspected, Uninspectable):
        logger.info("The draft's tensors are not checked. %s", draft.uninspected)
    if draft.corrections:
        verb = "would overrule" if only_report else "overrule"
        logger.info("The draft's tensors %s its config: %s.", verb, ", ".join(draft.corrections))
    for doubt in reviewed.doubts:
        logger.warning("%s", doubt)
