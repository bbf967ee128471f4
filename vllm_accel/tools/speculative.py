"""The speculative config that a command's arguments stand for."""

from argparse import Namespace
from contextlib import suppress

from vllm_accel import methods
from vllm_accel.checkpoint import CheckpointError, json_files
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.compat.configs import Fields
from vllm_accel.methods import Method, bundled, mtp_head, reader
from vllm_accel.methods.block import config as block
from vllm_accel.methods.draft import Draft
from vllm_accel.tools.serve_command import UsageError

LONGEST_BLOCK = 15  # Ascend verifies no more.


def config_of(arguments: Namespace, draft: str | None) -> Fields:
    """Complete the user's speculative config, which stays empty for a target alone.

    Raises UsageError.
    """
    given = arguments.speculative_config
    if draft is not None and given.get("model", draft) != draft:
        raise UsageError("--draft and --speculative-config name different drafts. Leave one out.")
    if draft is None and not given:
        return {}
    if draft is None and not given.keys() & {"method", "model", "subfolder"}:
        raise UsageError(
            "Name a draft with --draft, or a method, as in "
            """--speculative-config '{"method": "mtp"}'"""
        )
    config, length = completed(arguments, draft)
    return config | {"num_speculative_tokens": length} | given


def completed(arguments: Namespace, draft: str | None) -> tuple[Fields, int]:
    """Return the method and the model, and a usual draft length. The user's own method stands."""
    given = arguments.speculative_config or {}
    name, method = draft or given.get("model"), given.get("method")
    if not isinstance(name, str) or methods.named(method or name) in methods.NGRAMS:
        method = method or name
        return {"method": method} if method else {}, methods.named(method).usual_length
    checkpoint = None
    if method is None or methods.named(method) in methods.BLOCK:
        with suppress(CheckpointError):  # Start-up says why.
            draft_access = Access(given.get("revision"), arguments.download_dir)
            checkpoint = reader.read(bundled.resolve(name), draft_access)
    method = method or _method_of(checkpoint, arguments).name
    length = methods.named(method).usual_length
    if checkpoint and methods.named(method) in methods.BLOCK:
        length = min(block.trained_length(checkpoint.config, method) or length, LONGEST_BLOCK)
    return {"method": method, "model": name}, length


def has_mtp_head(arguments: Namespace, depth: int) -> bool | None:
    """Say whether the target has an MTP head, or None if its tensors' names cannot be read."""
    with suppress(CheckpointError):
        return bool(mtp_head.read(locate(arguments.model, access(arguments)), depth).tensors)
    return None


def access(arguments: Namespace) -> Access:
    """Collect the flags that decide which files the target's name stands for."""
    return Access(arguments.revision, arguments.download_dir, arguments.hf_token)


def _method_of(draft: Draft | None, arguments: Namespace) -> Method:
    """Take Eagle3 where the checkpoint does not tell, so that its checks name what is wrong."""
    if draft is None or draft.method is None:
        return methods.EAGLE3
    if draft.method is methods.DRAFT_MODEL:
        with suppress(CheckpointError):
            target = json_files.read_config(locate(arguments.model, access(arguments)))
            sizes = ("hidden_size", "num_hidden_layers")
            if all(draft.saved.get(size) == target.get(size) for size in sizes):
                return methods.EAGLE3  # A copy of the target is a slip, unless the method is named.
    return draft.method
