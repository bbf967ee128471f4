"""Renders the sections of the manual that come from the package's own records."""

from collections import defaultdict
from functools import partial

from packaging.version import Version

from tests.package.findings import MEANINGS
from tests.support.generated import ROOT, markdown_table
from vllm_accel import releases, settings
from vllm_accel.findings import Consequence
from vllm_accel.patching.registry import registry
from vllm_accel.plan.vllm_rules import RULES as VLLM_RULES
from vllm_accel.platforms.ascend.rules import RULES as ASCEND_RULES
from vllm_accel.platforms.rocm.rules import RULES as ROCM_RULES


def span(package, bounds):
    ends = [bounds.began and f"from {bounds.began}", bounds.fixed and f"before {bounds.fixed}"]
    return f"{package} {', '.join(filter(None, ends))}" if any(ends) else ""


def scope(rule):
    return [", ".join(rule.archs), span("vLLM", rule.vllm), span("AITER", rule.aiter)]


def in_brackets(remarks):
    return f" ({'; '.join(filter(None, remarks))})" if any(remarks) else ""


def pinned_sets():
    tables = []
    for vendor in ("ascend", "rocm"):
        sets = [pinned for pinned in releases.PINNED_SETS if pinned.vendor == vendor]
        rows = [[name, *(", ".join(pinned.pins[name]) for pinned in sets)] for name in sets[0].pins]
        rows.append(["image", *(f"`{pinned.image}`" for pinned in sets)])
        tables.append(markdown_table(["", *(f"`{vendor}-{pinned.line}`" for pinned in sets)], rows))
    return "\n".join(tables)


def rocm_choices():
    """The MI300X's rows of the newest table that tests/platforms/test_rocm.py has pinned."""
    files = (ROOT / "tests/platforms/choices").glob("rocm-*.md")
    newest = max(files, key=lambda file: Version(file.stem.removeprefix("rocm-")))
    lines = [line for line in newest.read_text().splitlines() if "gfx942" in line]
    rows = [line.strip("| ").split(" | ")[1:] for line in lines]
    title = f"Model, on vLLM {newest.stem.removeprefix('rocm-')}"
    return markdown_table([title, "AITER off", "AITER on"], rows)


def rocm_faults():
    """The wrong results and crashes of each backend."""
    lines = defaultdict(list)
    for rule in ROCM_RULES:
        if rule.backends and rule.consequence is not Consequence.LESS_SPEED:
            remarks = scope(rule)
            if rule.consequence is Consequence.WRONG_OUTPUT:
                remarks.append("**wrong output**")
            lines[rule.backends].append(f"- [{rule.meaning}]({rule.source}){in_brackets(remarks)}")
    paragraphs = []
    for backends in sorted(lines, key=lambda backends: (len(backends), backends)):
        names = ", ".join(f"`{name}`" for name in backends)
        paragraphs += [f"{'Each of ' * (len(backends) > 1)}{names}:", "\n".join(lines[backends])]
    return "\n\n".join(paragraphs) + "\n"


def variables():
    def meaning(variable):
        if not hasattr(variable, "values"):
            return variable.meaning
        default, *others = (f"`{value}`" for value in variable.values)
        return f"{default} (default), {', '.join(others)}. {variable.meaning}"

    rows = [[f"`{variable.name}`", meaning(variable)] for variable in settings.VARIABLES]
    return markdown_table(["Variable", "Meaning"], rows)


def findings():
    meanings = defaultdict(list, {name: [meaning] for name, meaning in MEANINGS.items()})
    for rule in (*ASCEND_RULES, *ROCM_RULES, *VLLM_RULES):
        if not rule.backends and rule.meaning not in meanings[rule.id]:
            meanings[rule.id].append(rule.meaning)
    return "".join(f"- `{name}`: {' Or: '.join(meanings[name])}\n" for name in sorted(meanings))


def patches(kind):
    """The first sentence of each patch's docstring, with a link to the rest."""

    def line(patch):
        remarks = [span("vLLM", patch.releases)]
        if kind == "fix" and patch.without is Consequence.WRONG_OUTPUT:
            remarks.append("**prevents wrong output**")
        link = f"[`{patch.name}`](../patches/{patch.name.replace('-', '_')}.py)"
        return f"- {link}{in_brackets(remarks)}: {patch.why.split('. ')[0].rstrip('.')}.\n"

    return "".join(line(patch) for patch in registry().patches if patch.kind == kind)


SECTIONS = {
    "pinned sets": ("docs/install.md", pinned_sets),
    "choices": ("docs/rocm.md", rocm_choices),
    "faults": ("docs/rocm.md", rocm_faults),
    "variables": ("docs/reference.md", variables),
    "findings": ("docs/reference.md", findings),
    "hooks": ("docs/reference.md", partial(patches, "hook")),
    "features": ("docs/reference.md", partial(patches, "feature")),
    "fixes": ("docs/reference.md", partial(patches, "fix")),
}
