"""Reads prompts from text lines, JSON, JSON Lines, CSV, TSV or YAML."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from vllm_accel.causes import first_line, one_line
from vllm_accel.tools import prompts
from vllm_accel.tools.prompts import Prompt

# ShareGPT's files are ten times this, and only their first conversations are wanted.
MAX_CHARACTERS = 64 << 20
MAX_YAML_CHARACTERS = 4 << 20
MAX_NESTING = 500
MAX_PROMPTS = 10_000

_SEPARATORS, _LONGEST_HEADINGS = ",;\t|", 10_000
_NO_SEPARATOR = "\x1f"
_EXCELS_SEPARATOR = re.compile(r"\Asep=.\n", re.IGNORECASE)
_LONE_QUOTE = re.compile(r'(?m)(^|\t)"[^"\t]*"[^"\t\n]')
_STARTS_AS_JSON = re.compile(r'\s*\[?\s*null\s*[,\n]|\s*(\[\s*)*\{\s*"|\s*\[\s*"')
# Anything but a value that spans lines. `[...]` is one conversation if there is another below it.
_JSON_LINES = re.compile(r"\s*([^\s\[{]|\Z|\{.*\}[ \t]*(\n|\Z)|\[.*\][ \t]*\n\s*\[)")
_LAST_COMMA = re.compile(r",(?=\s*\]\s*\Z)")


class PromptFileError(ValueError):
    """The file gives no prompts that can be used."""


def read_prompts(path: Path | str, limit: int = MAX_PROMPTS) -> list[Prompt]:
    """The file's first `limit` prompts, from its start. Raises PromptFileError."""
    path = Path(path)
    text, cut_short = _read_text(path)
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        found = _from_yaml(path, text)
    elif suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        found = _from_json(path, text, cut_short)
    elif text.strip() and (suffix in (".csv", ".tsv") or _separator(text)):
        found = _from_table(path, text)
    else:
        found = (Prompt(line.strip()) for line in text.split("\n"))
    first = list(islice((prompt for prompt in found if prompt.text), limit))
    if not first:
        searched = f" in its first {MAX_CHARACTERS:,} characters" if cut_short else ""
        raise PromptFileError(f"{path} has no prompts{searched}.")
    return first


def _read_text(path: Path) -> tuple[str, bool]:
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            text, cut_short = file.read(MAX_CHARACTERS), bool(file.read(1))
    except OSError as error:
        raise PromptFileError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise PromptFileError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    if "\0" in text:
        raise PromptFileError(f"{path} is not text. Save it as CSV or JSON Lines, in UTF-8.")
    return text, cut_short


def _from_json(path: Path, text: str, cut_short: bool) -> Iterator[Prompt]:
    import ijson

    by_line = bool(_JSON_LINES.match(text))
    unit, number = "The record on line" if by_line else "Record", 1
    try:
        for record in _lines(text) if by_line else _document(text, cut_short):
            yield prompts.from_record(record)
            number += 1
    except (json.JSONDecodeError, ijson.JSONError) as error:
        if cut_short:
            return
        cause = f"{error.msg}: line {number}" if by_line else first_line(error).rstrip(".")
        raise PromptFileError(f"{path} is not valid JSON: {cause}.") from None
    except (ValueError, RecursionError) as error:
        raise _at_fault(f"{unit} {number}", path, error) from None


def _lines(text: str) -> Iterator[object]:
    return (line and json.loads(line, strict=False) for line in map(str.strip, text.split("\n")))


def _document(text: str, cut_short: bool) -> Iterator[object]:
    """An array's items, or objects that follow each other as jq prints them."""
    import ijson

    array = text.lstrip().startswith("[")
    if array and not cut_short:  # ijson would refuse the NaN that Python writes.
        return json.loads(_LAST_COMMA.sub("", text), strict=False)
    events = ijson.parse(io.BytesIO(text.encode()), multiple_values=True, buf_size=1024)
    return ijson.items(map(_within_nesting, events), "item" if array else "")


def _within_nesting(event: tuple[str, str, object]) -> tuple[str, str, object]:
    """ijson has no limit, and keeps the whole path of each level."""
    if event[0].count(".") > MAX_NESTING:
        raise RecursionError
    return event


def _from_table(path: Path, text: str) -> Iterator[Prompt]:
    text = _EXCELS_SEPARATOR.sub("", text.lstrip("\n"), count=1)
    separator = _separator(text)
    if separator is None:
        raise PromptFileError(
            f"{path} has no heading that says which column holds the prompts. Name that column "
            f"one of: {', '.join(prompts.KEYS)}. Or save one prompt a line, as .txt."
        )
    csv.field_size_limit(MAX_CHARACTERS)
    # Tools that write TSV do not agree on quotes, and a lone one is then a part of the text.
    literal = separator == "\t" and _LONE_QUOTE.search(text)
    rows = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=True,
    )
    try:
        headings = next(row for row in rows if any(row))
        for row in rows:
            if any(row[len(headings) :]):
                raise ValueError(
                    f"has more cells than headings: put text with {separator!r} in quotes"
                )
            yield prompts.from_record(dict(zip(headings, row, strict=False)))
    except csv.Error as error:
        raise PromptFileError(f"{path} is no valid table: {error}: line {rows.line_num}.") from None
    except (ValueError, RecursionError) as error:
        raise _at_fault(f"The row on line {rows.line_num}", path, error) from None


def _separator(text: str) -> str | None:
    """The one under which the first row has a heading that we know."""
    first = re.sub(r"\A[\s,;|]*\n", "", text).partition("\n")[0][:_LONGEST_HEADINGS]

    def width(separator: str) -> int:
        cells = next(csv.reader([first], delimiter=separator, skipinitialspace=True), [])
        return len(cells) if {cell.strip().lower() for cell in cells} & set(prompts.KEYS) else 0

    separator = max(_SEPARATORS, key=width)
    if width(separator) == 1:  # With one column, a comma is a part of the text.
        return _NO_SEPARATOR
    return separator if width(separator) else None


def _from_yaml(path: Path, text: str) -> Iterator[Prompt]:
    import yaml

    if len(text) > MAX_YAML_CHARACTERS:
        raise PromptFileError(
            f"{path} has over {MAX_YAML_CHARACTERS:,} characters. Use JSON Lines."
        )

    class AsText(yaml.BaseLoader):
        """Or the prompts `no` and `42` would be lost."""

    AsText.add_implicit_resolver("null", re.compile(r"(~|null|Null|NULL)\Z"), None)
    AsText.add_constructor("null", lambda *_: None)
    number = 1
    try:
        for document in yaml.load_all(text, AsText):
            for record in _records(document):
                yield prompts.from_record(record)
                number += 1
    except yaml.YAMLError as error:
        raise PromptFileError(f"{path} is not valid YAML: {one_line(error)}") from None
    except (ValueError, RecursionError) as error:
        raise _at_fault(f"Record {number}", path, error) from None


def _records(document: object) -> list[object]:
    """A list, a list under a name such as `prompts`, or one record."""
    if isinstance(document, dict) and not {str(k).lower() for k in document} & set(prompts.KEYS):
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 else document
    return document if isinstance(document, list) else [document]


def _at_fault(record: str, path: Path, error: Exception) -> PromptFileError:
    cause = "is nested too deeply" if isinstance(error, RecursionError) else str(error)
    return PromptFileError(f"{record} of {path} {cause}.")
