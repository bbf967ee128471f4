"""Writes a copy of a draft whose config names its layers where every vLLM looks for them."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_accel.checkpoint.hubs import Repository
from vllm_accel.checkpoint.json_files import CONFIG
from vllm_accel.checkpoint.sources import Folder, Source
from vllm_accel.compat.configs import Fields, Model
from vllm_accel.methods.draft import Draft
from vllm_accel.methods.eagle import fields, fit
from vllm_accel.tools.serve_command import UsageError


def expect_room(output: Path, draft: str) -> None:
    """Refuse now what would be found out after minutes of measuring. Raises UsageError."""
    output = output.resolve()
    if os.path.isdir(draft) and output.is_relative_to(Path(draft).resolve()):  # noqa: PTH112
        raise UsageError("--output is in the draft's own folder, which is never changed.")
    if output.exists() and (not output.is_dir() or any(_files_in(output))):
        raise UsageError(f"{output} exists. Give --output a new or empty folder.")
    parent = next(path for path in (output, *output.parents) if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"--output cannot be made: {parent} is no folder that you can write to.")


def config(draft: Draft, ids: Sequence[int], target: Model) -> Fields:
    """Name the layers in the config, and put right whatever else the plugin would at start-up."""
    flat = {**draft.config, fields.IDS_KEY: list(ids)}
    if fields.IDS_KEY in fields.nested(flat):
        flat["eagle_config"] = fields.nested(flat) | {fields.IDS_KEY: list(ids)}
    return fit.config_for_vllm(replace(draft, config=flat), fit.Target.from_model(target)) or flat


def write(source: Source, config: Fields, output: Path) -> None:
    """Write all of the copy or nothing. Raises OSError.

    The folder is filled and not replaced: it may be a mount point, or a shell's own.
    """
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".vllm-accel.", dir=output) as scratch:
        files = filter(Path.is_file, _files_in(_on_disk(source)))
        # Contents, not links: a hub's cache is made of those.
        copies = [shutil.copyfile(f, Path(scratch, f.name)) for f in files if f.name != CONFIG]
        Path(scratch, CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if any(_files_in(output)):
            raise FileExistsError("it is no longer empty")
        # The config comes last, so that no part of a draft passes for a whole one.
        for file in (*copies, Path(scratch, CONFIG)):
            file.replace(output / file.name)


def _files_in(folder: Path) -> Iterator[Path]:
    return (f for f in folder.iterdir() if f.name != "lost+found" and not f.name.startswith("."))


def _on_disk(source: Source) -> Path:
    if isinstance(source, Folder):
        return source.path
    from huggingface_hub import snapshot_download

    assert isinstance(source, Repository)
    wanted = ["*.json", "*.py", "*.md", "LICENSE*"]
    wanted.append("*.safetensors" if any(".safetensors" in f for f in source.files) else "*model*")
    commit, cache = source.commit, source.access.download_dir
    folder = snapshot_download(source.name, revision=commit, cache_dir=cache, allow_patterns=wanted)
    return Path(folder)
