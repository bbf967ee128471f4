"""The generated parts of docs/models.md."""

import textwrap
from collections import Counter, defaultdict

from tests.support.generated import markdown_table
from tests.support_matrix import methods, rocm
from vllm_accel.methods.support_matrix import Status, releases
from vllm_accel.releases import LINES

RAN = (Status.VERIFIED, Status.RUNS)
NOT_ON_ROCM = "Verified, except in the class for ROCm"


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
        count = Counter(record.status for record in text_records(line))
        figures = [*(count[status] for status in Status), gained(line)]
        rows.append([releases()[line].vllm, *map(str, figures)])
    statuses = [status.value.capitalize() for status in Status]
    return markdown_table(["vLLM", *statuses, "Verified only with the plugin"], rows)


def served():
    """A paragraph of architectures for each verdict but `refused`."""
    names = defaultdict(list)
    for name, record in _newest_records().items():
        if not (record.kind == "multimodal" and record.status is Status.UNTRIED):
            title = NOT_ON_ROCM if name in rocm.UNVERIFIED else record.status.value.capitalize()
            names[title].append(name + ("✚" if record.stock else ""))
    titles = ("Verified", NOT_ON_ROCM, "Runs", "Upstream", "Untried")
    return "\n".join(_paragraph(title, names[title]) for title in titles if names[title])


def refused():
    """The refused architectures by reason, then those that only an older line refuses."""
    newest = _newest_records()
    by_reason, by_lines = defaultdict(list), defaultdict(list)
    for name, record in newest.items():
        if record.status is Status.REFUSED:
            by_reason[record.reason].append(name)
        elif lines := [line for line in LINES if _is_refused(name, line)]:
            by_lines[" and ".join(lines)].append(name)
    older = [_paragraph(f"Refused only on {lines}", names) for lines, names in by_lines.items()]
    return "\n".join([_by_reason(by_reason), *older])


def caveats():
    """What the verdicts of the architectures that ran leave out."""
    by_reason = defaultdict(list)
    for name, record in _newest_records().items():
        for reason in record.reason.split("; ") if record.status in RAN else ():
            if reason and not reason.startswith(("transformers has no", "compared with")):
                by_reason[reason].append(name)
    return _by_reason(by_reason)


def other_methods():
    """Each verdict on an MTP head, and each failure of another method."""
    names = defaultdict(list)
    for name, verdicts in sorted(methods.stored().items()):
        for method, title in methods.TITLES.items():
            verdict = verdicts.get(method)
            if verdict and (title == "MTP" or verdict == "fails"):
                names[f"{title} {verdict}"].append(name)
    return "\n".join(_paragraph(title, names[title]) for title in sorted(names, reverse=True))


def _newest_records():
    """Each architecture's record on the newest line that registers it, in order of name."""
    records = {}
    for line in reversed(LINES):
        records |= releases()[line].architectures
    return {name: records[name] for name in sorted(records, key=lambda name: (name.lower(), name))}


def _is_refused(name, line):
    record = releases()[line].architectures.get(name)
    return record is not None and record.status is Status.REFUSED


def _by_reason(names):
    return "".join(
        f"- {', '.join(map(_short, names[reason]))}: {reason}.\n" for reason in sorted(names)
    )


def _paragraph(title, names):
    return textwrap.fill(f"**{title}:** {', '.join(map(_short, names))}.", 110) + "\n"


def _short(name):
    return name.replace("ForCausalLM", "")
