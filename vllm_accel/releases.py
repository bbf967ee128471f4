"""The release lines that we support, and the set of versions that works on each device."""

from collections.abc import Collection

from packaging.version import InvalidVersion, Version

LINES = ("0.35", "0.23", "0.18")
"""Newest first. The first is the default."""


def line_of(version: str) -> str | None:
    """The line of a vLLM version such as `0.18.0+rocm700`, or None if it is on none of ours."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    line = f"{parsed.major}.{parsed.minor}"
    return line if line in LINES else None


def working_release(lines: Collection[str]) -> str:
    """The newest of these lines, as a release to install."""
    return f"vLLM {next(line for line in LINES if line in lines)}.0"
