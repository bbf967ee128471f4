"""Reads prompts from text lines, JSON, JSON Lines, CSV, TSV or YAML, as the file's suffix says."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from vllm_accel.causes import one_line
from vllm_accel.tools import prompts
from vllm_accel.tools.prompts import Prompt

# ShareGPT's files are ten times this, and only their first conversations are wanted.
MAX_CHARACTERS = 64 << 20
MAX_YAML_CHARACTERS = 4 << 20
MAX_PROMPTS = 10_000

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_HEADING = re.compile(rf'(?i)(?:^|([,;|\t]))[ "]*(?:{"|".join(prompts.KEYS)})[ "]*(?:$|([,;|\t]))')
_LONE_QUOTE = re.compile(r'(?m)(^|\t)"[^"\t]*"[^"\t\n]')

_Records = Iterator[tuple[str, object]]
"""Each record with its place. Raises ValueError, whose text follows the file's name."""


class PromptFileError(ValueError):
    """The file gives no prompts that can be used."""


def read_prompts(path: Path | str, limit: int = MAX_PROMPTS) -> list[Prompt]:
    """Read the first `limit` prompts of a file. Raises PromptFileError."""
    suffix, first = Path(path).suffix.lower(), list[Prompt]()
    try:
        with Path(path).open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            text, cut_short = file.read(MAX_CHARACTERS), bool(file.read(1))
        if "\0" in text:
            raise UnicodeError
        reader = _READERS.get(suffix or ".txt")
        if reader is None or (not suffix and text.lstrip().startswith(("{", "["))):
            raise ValueError(f"needs a suffix that tells its format: {', '.join(_READERS)}")
        with suppress(json.JSONDecodeError) if cut_short else nullcontext():
            for place, record in reader(text):
                first += [prompt] if (prompt := _prompt(place, record)).text else []
                if len(first) == limit:
                    break
    except OSError as error:
        raise PromptFileError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise PromptFileError(f"{path} is not text in Unicode. Save it as UTF-8.") from None
    except RecursionError:
        raise PromptFileError(f"{path} is nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise PromptFileError(f"{path} is not valid JSON: {error}.") from None
    except ValueError as error:
        raise PromptFileError(f"{path} {error}.") from None
    if not first:
        searched = f" in its first {MAX_CHARACTERS:,} characters" if cut_short else ""
        raise PromptFileError(f"{path} has no prompts{searched}.")
    return first


def _prompt(place: str, record: object) -> Prompt:
    try:
        return prompts.from_record(record)
    except ValueError as error:
        raise ValueError(f"cannot be used: {place} {error}") from None


def _text_lines(text: str) -> _Records:
    return (("a line", line) for line in text.split("\n"))


def _json_values(text: str, start: int = 0, closing: str = "") -> _Records:
    """Decode one value at a time, so that the start of a very large file can be used."""
    decoder, line, counted = json.JSONDecoder(strict=False), 1, 0
    while text[(start := next(_BETWEEN_VALUES.finditer(text, start)).end()) : start + 1] != closing:
        line, counted = line + text.count("\n", counted, start), start
        value, start = decoder.raw_decode(text, start)
        yield f"the record on line {line}", value
    if text[start + 1 :].strip():
        raise ValueError("goes on after its array. If it has a record a line, name it .jsonl")


def _json(text: str) -> _Records:
    array = re.match(r"\s*\[", text)
    return _json_values(text, array.end(), "]") if array else _json_values(text)


def _table(text: str) -> _Records:
    csv.field_size_limit(MAX_CHARACTERS)
    above = re.match(r"(?i)(sep=.\n)?([\s,;|]*\n)?", text)  # as spreadsheets write them
    assert above is not None
    if not (known := _HEADING.search(text[above.end() :].partition("\n")[0])):
        raise ValueError(
            "has no heading that says which column holds the prompts. Name that column one of: "
            f"{', '.join(prompts.KEYS)}. Or save one prompt a line, as .txt"
        )
    separator = known[1] or known[2] or "\x1f"  # With one column, a comma is a part of the text.
    # Tools that write TSV do not agree on quotes, and a lone one is then a part of the text.
    literal = separator == "\t" and _LONE_QUOTE.search(text)
    lines = io.StringIO("\n" * above[0].count("\n") + text[above.end() :])
    rows = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=True,
    )
    try:
        headings = next(filter(any, rows))
        for row in rows:
            if any(row[len(headings) :]):
                raise csv.Error(f"more cells than headings. Put text with {separator!r} in quotes")
            yield f"the row on line {rows.line_num}", dict(zip(headings, row, strict=False))
    except csv.Error as error:
        raise ValueError(f"is not a valid table at line {rows.line_num}: {error}") from None


def _yaml(text: str) -> _Records:
    import yaml

    class AsText(yaml.BaseLoader):
        """Keeps the prompts `no` and `42` as they are written."""

    if len(text) > MAX_YAML_CHARACTERS:
        raise ValueError(f"has over {MAX_YAML_CHARACTERS:,} characters. Use JSON Lines")
    AsText.add_implicit_resolver("null", re.compile(r"(~|null|Null|NULL)\Z"), None)
    AsText.add_constructor("null", lambda *_: None)
    try:
        documents = list(yaml.load_all(text, AsText))
    except yaml.YAMLError as error:
        raise ValueError(f"is {one_line(error)}") from None
    records = (record for document in documents for record in _unwrapped(document))
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _unwrapped(document: object) -> list[object]:
    """Give the records of a list, of a list under a name such as `prompts`, or the one record."""
    if isinstance(document, dict) and not {str(k).lower() for k in document} & set(prompts.KEYS):
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 else document
    return document if isinstance(document, list) else [document]


_READERS = {
    ".txt": _text_lines,
    ".json": _json,
    **dict.fromkeys((".jsonl", ".ndjson"), _json_values),
    **dict.fromkeys((".csv", ".tsv"), _table),
    **dict.fromkeys((".yaml", ".yml"), _yaml),
}
