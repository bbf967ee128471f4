"""Why a checkpoint could not be read. Each message is one line."""

import reprlib

LFS_POINTER = b"version https://git-lfs"


class CheckpointError(ValueError):
    """Unless it is Uninspectable, vLLM could not load it either."""


class Uninspectable(CheckpointError):
    """We cannot look into it here and now. vLLM may still be able to load it."""


class Unreachable(Uninspectable):
    """It is not where its name points, or that place does not answer."""


class NoWeights(Uninspectable):
    """It has a config and no weights, which is enough for some of vLLM's loaders."""


def expect_content(where: str, start: bytes) -> None:
    """Name the two usual stand-ins for a file that was never fetched."""
    if not start:
        raise CheckpointError(f"{where} is empty. Download it again.")
    if start.startswith(LFS_POINTER):
        raise CheckpointError(
            f"{where} is a Git LFS pointer, not the file itself. Run 'git lfs pull' in its folder."
        )


def shown(value: object) -> str:
    """Quote a value from a file, shortened and with its control characters escaped."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = 100
    return short.repr(value)
