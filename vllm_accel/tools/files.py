"""Writes a file so that a reader sees the old one or the new one, whoever else is writing."""

import uuid
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
