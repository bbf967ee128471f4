"""The generated parts of docs/models.md."""

from collections import Counter

from tests.support.generated import markdown_table
from tests.support_matrix import methods
from vllm_accel.methods.support_matrix import Status, releases
from vllm_accel.releases import LINES

RAN = (Status.VERIFIED, Status.RUNS)


def text_records(line):
    """Those of the attention-based text architectures."""
    records = releases()[line].architectures.values()
    return [record for record in records if record.kind == "attention"]


def gained(line):
    """How many of them are verified with the plugin, and fail without it."""
    return sum(each.status is Status.VERIFIED and bool(each.stock) for each in text_records(line))


def totals():
    rows = []
    for line in LINES:
        release, records = releases()[line], text_records(line)
        count = Counter(record.status for record in records)
        ran = sum(count[status] for status in RAN)
        figures = [len(records), *(count[status] for status in Status)]
        share = f"{ran / len(records):.1%}"
        rows.append(
            [release.vllm, release.transformers, *map(str, figures), share, str(gained(line))]
        )
    statuses = [status.value.capitalize() for status in Status]
    headings = ["vLLM", "transformers", "All", *statuses, "Verified or runs", "Verified, and ✚"]
    return markdown_table(headings, rows)


def architectures(multimodal):
    by_line = [releases()[line].architectures for line in LINES]
    names = {
        name
        for records in by_line
        for name, record in records.items()
        if (record.kind == "multimodal") == multimodal and not _is_a_bare_wrapper(record)
    }
    rows = []
    for name in sorted(names, key=lambda name: (name.lower(), name)):
        records = [each.get(name) for each in by_line]
        rows.append([f"`{name}`", *map(_verdict, records), _notes(records)])
    return markdown_table(["Architecture", *LINES, "Notes"], rows)


def other_methods():
    found = sorted(methods.stored().items(), key=lambda each: (each[0].lower(), each[0]))
    rows = [[f"`{name}`", *map(verdicts.get, methods.TITLES)] for name, verdicts in found]
    return markdown_table(["Architecture", *methods.TITLES.values()], rows)


def _is_a_bare_wrapper(record):
    return record.kind == "multimodal" and record.status is Status.UNTRIED


def _verdict(record):
    if record is None:
        return ""
    gains = record.stock and record.status not in (Status.REFUSED, Status.UNTRIED)
    return record.status.value + (" ✚" if gains else "")


def _notes(records):
    """Each reason once, with its lines unless it holds on all that have the architecture."""
    lines_of = {}
    for line, record in zip(LINES, records, strict=True):
        for reason in record.reason.split("; ") if record else ():
            if reason and reason != "transformers has no such model":  # what `runs` means
                lines_of.setdefault(reason, []).append(line)
    present = sum(record is not None for record in records)
    return "; ".join(
        reason if len(lines) == present else f"{', '.join(lines)}: {reason}"
        for reason, lines in lines_of.items()
    )
