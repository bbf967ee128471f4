"""JSON that comes with a checkpoint, read within limits."""

import json

from vllm_accel.checkpoint.errors import CheckpointError, Uninspectable, Unreachable, expect_content
from vllm_accel.checkpoint.sources import Source, size_of
from vllm_accel.compat.configs import Fields

CONFIG = "config.json"
MAX_CONFIG_BYTES = 16 << 20
MAX_TABLE_BYTES = 100_000_000  # for a header or an index: the safetensors library's own limit
MAX_NESTING = 64


def read_config(source: Source) -> Fields:
    if CONFIG in source.files:
        return read_object(source, CONFIG, MAX_CONFIG_BYTES)
    if "params.json" in source.files:
        raise Uninspectable(f"{source.name} is in Mistral's own format.")
    raise Unreachable(f"{source.name} has no {CONFIG}. Name the folder that holds it.")


def read_object(source: Source, file: str, limit: int) -> Fields:
    where = source.where(file)
    with source.open(file) as stream:
        size = size_of(stream)
        expect_within(where, size, limit)
        text = stream.read(size)
    expect_content(where, text)
    return parse_object(where, text)


def expect_within(where: str, size: int, limit: int) -> None:
    if size > limit:
        raise CheckpointError(
            f"{where} takes {size:,} bytes, and the limit is {limit:,}. Is it the right file?"
        )


def parse_object(where: str, text: bytes) -> Fields:
    try:
        value = json.loads(text)  # from bytes, so that it copes with a BOM and with UTF-16
        _expect_shallow(value, MAX_NESTING)
    except RecursionError:
        raise CheckpointError(f"{where} is nested more than {MAX_NESTING} levels deep.") from None
    except ValueError as error:
        raise CheckpointError(
            f"{where} is not valid JSON ({error}). It is cut short, or was edited wrongly."
        ) from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{where} holds a {type(value).__name__}, not a JSON object.")
    return value


def _expect_shallow(value: object, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for member in value.values() if isinstance(value, dict) else value:
            _expect_shallow(member, levels - 1)
