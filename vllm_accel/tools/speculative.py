"""The speculative config that a command's arguments stand for."""

from contextlib import suppress
from typing import Any

from vllm_accel import methods
from vllm_accel.checkpoint import CheckpointError, json_files
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.compat.configs import Fields
from vllm_accel.methods import Method, bundled, mtp_head, reader
from vllm_accel.methods.block import config as block
from vllm_accel.methods.draft import Draft
from vllm_accel.tools.serve_command import UsageError

LONGEST_BLOCK = 15  # Ascend verifies no more.


def config_of(arguments: Any, draft: str | None) -> Fields:
    """Empty for a target alone. Raises UsageError."""
    given = arguments.speculative_config
    if draft is not None and given.get("model", draft) != draft:
        raise UsageError(f"the speculative config's model is {given['model']!r}, not {draft!r}")
    if draft is None and not given:
        return {}
    if draft is None and not given.keys() & {"method", "model", "subfolder"}:
        raise UsageError(
            "name a draft with --draft, or a method, as in "
            """--speculative-config '{"method": "mtp"}'"""
        )
    config, length = completed(arguments, draft)
    return config | {"num_speculative_tokens": length} | given


def completed(arguments: Any, draft: str | None) -> tuple[Fields, int]:
    """The method and the model, and a usual draft length. The user's own method stands."""
    given = arguments.speculative_config or {}
    name, method = draft or given.get("model"), given.get("method")
    looks_up = methods.named(method or name) in methods.NGRAMS
    if not isinstance(name, str) or looks_up:
        method = method or name
        return {"method": method} if method else {}, methods.named(method).usual_length
    found = None
    if method is None or methods.named(method) in methods.BLOCK:
        with suppress(CheckpointError):  # Start-up says why.
            access = Access(given.get("revision"), arguments.download_dir)
            found = reader.read(bundled.resolve(name), access)
    method = method or _told(found, arguments).name
    length = methods.named(method).usual_length
    if found and methods.named(method) in methods.BLOCK:
        length = min(block.trained_length(found.config, method) or length, LONGEST_BLOCK)
    return {"method": method, "model": name}, length


def has_mtp_head(arguments: Any, depth: int) -> bool | None:
    """None if its tensors' names cannot be read."""
    with suppress(CheckpointError):
        return bool(mtp_head.read(locate(arguments.model, _access(arguments)), depth).tensors)
    return None


def _told(found: Draft | None, arguments: Any) -> Method:
    """Eagle3 where the checkpoint does not tell, so that its checks name what is wrong."""
    if found is None or found.method is None:
        return methods.EAGLE3
    if found.method is methods.DRAFT_MODEL:
        with suppress(CheckpointError):
            target = json_files.read_config(locate(arguments.model, _access(arguments)))
            sizes = ("hidden_size", "num_hidden_layers")
            if all(found.saved.get(each) == target.get(each) for each in sizes):
                return methods.EAGLE3  # A copy of the target is a slip, unless the method is named.
    return found.method


def _access(arguments: Any) -> Access:
    return Access(arguments.revision, arguments.download_dir, arguments.hf_token)
