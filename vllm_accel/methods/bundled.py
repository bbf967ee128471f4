"""The draft that ships in the package, for SmolLM2-135M-Instruct."""

from pathlib import Path

NAME = "vllm_accel/demo_draft"
FOLDER = Path(__file__).parents[1] / "demo_draft"


def resolve(name: str) -> str:
    """Turn the draft's name into its path, so that it works in any folder and with no hub."""
    return str(FOLDER) if name.rstrip("/") == NAME and not Path(name).is_dir() else name
