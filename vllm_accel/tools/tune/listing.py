"""Reads the stored results, and says of each whether a server would use it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from vllm_accel.compat.configs import Setup
from vllm_accel.plan import tuned
from vllm_accel.plan import tuned_results as results
from vllm_accel.plan.tuned_results import Key, Measured, UnusableResult
from vllm_accel.platforms.catalog import current_card
from vllm_accel.tools import serve_command, speculative
from vllm_accel.tools.pasted import Command
from vllm_accel.tools.serve_command import UsageError


@dataclass(frozen=True)
class Listed:
    file: str
    used: bool
    """By the server that was named, or else by one of its setup on this machine."""
    why: str
    written: str | None = None
    result: Measured | None = None


def key_of(command: Command, draft: str | None) -> Key:
    """As that server would build it on this machine. Raises UsageError."""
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


def listed(folder: Path, server: Key | None) -> Iterator[Listed]:
    device = current_card().tuning_name()
    for path in sorted(folder.glob("*.json")):
        try:
            found = results.read(path)
        except UnusableResult as error:
            yield Listed(str(path), False, f"{error}. Run `vllm-accel tune` to replace it.")
            continue
        if found:
            obstacle = _obstacle(path, found, server.setup if server else {"device": device})
            use = "This server uses it." if server else "A server of this setup uses it here."
            written = datetime.fromtimestamp(path.stat().st_mtime).astimezone()
            when = written.isoformat(timespec="minutes")
            yield Listed(str(path), not obstacle, obstacle or use, when, found)


def _obstacle(path: Path, found: Measured, wanted: Mapping[str, object]) -> str | None:
    if path.name != found.key.file_name:
        return f"A server looks for it under the name {found.key.file_name}."
    stored = {"method": "eagle3"} | found.key.setup
    wanted = {"method": "eagle3"} | dict(wanted) if "target" in wanted else wanted
    if differing := list(_differences(stored, wanted)):
        return f"It is for another setup: {'; '.join(differing)}."
    if changes := results.changed_since(found, tuned.versions()):
        return f"It is stale: {'; '.join(changes)}. Run `vllm-accel tune` again."
    return None


def _differences(stored: Mapping[str, object], wanted: Mapping[str, object]) -> Iterator[str]:
    for name, now in wanted.items():
        then = stored.get(name)
        if isinstance(then, dict) and isinstance(now, dict):
            both = dict.fromkeys(then) | now
            yield from (f"{name} {each}" for each in _differences(then, both))
        elif then != now:
            yield f"{name} {_short(then)}, not {_short(now)}"


def _short(value: object) -> str:
    return "a model" if isinstance(value, dict) else str(value)
