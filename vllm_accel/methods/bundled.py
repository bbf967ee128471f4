"""The draft that ships in the package, for SmolLM2-135M-Instruct."""

from pathlib import Path

NAME = "vllm_accel/demo_draft"
FOLDER = Path(__file__).parents[1] / "demo_draft"


def resolve(name: str) -> str:
    """Its path in a clone names it in any folder, and is never looked for on a hub."""
    return str(FOLDER) if name.rstrip("/") == NAME and not Path(name).is_dir() else name
