"""Reads the stored results, and says of each whether a server would use it."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from vllm_accel.compat.configs import Setup
from vllm_accel.plan import tuned, tuned_results
from vllm_accel.plan.tuned_results import Key, Measured, UnusableResult
from vllm_accel.platforms.catalog import current_card
from vllm_accel.tools import serve_command, speculative
from vllm_accel.tools.serve_command import Command, UsageError


@dataclass(frozen=True)
class Listed:
    file: str
    used: bool
    why: str
    written: str
    result: Measured | None


def key_of(command: Command, draft: str | None) -> Key:
    """Build the key as that server would on this machine. Raises UsageError."""
    from vllm.plugins import load_general_plugins

    from vllm_accel.tools.check import dry_run

    load_general_plugins()
    arguments = serve_command.parse(command.target, command.flags)
    arguments.speculative_config = speculative.config_of(arguments, draft)
    if not arguments.speculative_config:
        raise UsageError("Only a server that speculates uses a result. Name a draft or a method.")
    outcome = dry_run.start(arguments, None)
    if outcome.error:
        raise UsageError(outcome.error.message)
    return tuned.key(Setup.from_config(outcome.config), current_card())


def examine(path: Path, server: Key | None) -> Listed:
    """Say whether that server uses the file, or else whether any server on this machine would."""
    written = datetime.fromtimestamp(path.lstat().st_mtime).astimezone().isoformat("T", "minutes")
    result, obstacle = None, None
    try:
        if not (result := tuned_results.read(path)):
            raise UnusableResult(f"{path} is a broken link")
        stored = result.key.fields()
        wanted = server.fields() if server else stored | {"device": current_card().tuning_name()}
        names = [name for name in stored | wanted if stored.get(name) != wanted.get(name)]
        if path.name != result.key.file_name:
            obstacle = f"A server looks for it under the name {result.key.file_name}."
        elif names:
            differences = (f"{name} {stored.get(name)}, not {wanted.get(name)}" for name in names)
            obstacle = f"It is for another setup: {'; '.join(differences)}."
        else:
            tuned_results.load(path.parent, Key(result.key.setup, tuned.versions()))
    except UnusableResult as error:
        obstacle = f"{error}. Run `vllm-accel tune` to replace it."
    use = "This server uses it." if server else "A server with this setup uses it here."
    why = obstacle or (result and result.caveat) or use
    return Listed(str(path), not obstacle, why, written, result)
