"""The `vllm serve` scripts in vllm-ascend's tutorials, filled in as their reader would."""

import os
import re
import subprocess
import sys
import tarfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.simulated.ascend import PINS
from tests.support.cache import built_once

BLOCK = re.compile(r"^[ \t]*```[^\n]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
TITLE = re.compile(r"^ *(?:#{2,} |=== |:+\{tab-item\}).*", re.MULTILINE)
CHIPS = {"310p": "310P|300I|Atlas [Ii]nference", "a5": "950|A5", "a3": "A3", "a2": "A2"}
SIZES = {
    "dp": "data.parallel",
    "tp": "tensor.parallel",
    "pcp": "context.parallel",
    "pp": "pipeline",
}
# By the first pattern that is found in the name of a placeholder, variable or argument.
VALUES = {
    "port_range": "20000-20100",
    "port|engine_id": "20000",
    r"(^|_)ip$|addr|host": "127.0.0.1",
    "device": "0",
    r"^1_(or|to)": "1",
    "rank|index": "0",
}


@dataclass(frozen=True)
class Script:
    page: str
    line: int
    chip: str
    text: str
    environment: dict
    arguments: list

    @property
    def name(self):
        return f"{self.page}:{self.line}"


def scripts(line):
    found = []
    for file in sorted(_pages(line).glob("*.md")):
        page = file.read_text()
        for block in BLOCK.finditer(page):
            if re.search(r"^[^#'\n]*vllm\s+serve\s", block[1], re.MULTILINE):
                found.append(_filled(file.stem, page, block))
    return found


def _filled(name, page, block):
    before = page[: block.start()]
    text = re.sub(r"^:substitutions:\n", "", textwrap.dedent(block[1]))
    text = re.sub(r"<([\w.]+)>", lambda placeholder: _value(placeholder[1], {}), text)
    sizes = _sizes(text, page[block.end() :] + before)
    code = re.sub(r"^\s*#.*", "", text, flags=re.MULTILINE)
    named = {int(n): _value(of, sizes) for of, n in re.findall(r'([\w-]+)[= ]"?\$\{?([1-9])', code)}
    used = re.findall(r"\$\{?([A-Za-z_]\w*+)(?!:[-+]|\[)", code)
    given = {name for name in used if not re.search(rf"(\s|^){name}\+?=|for {name} ", code)}
    section = re.split(r"^## ", BLOCK.sub("", before), flags=re.MULTILINE)[-1]
    indent = len(block[0]) - len(block[0].lstrip())
    titles = [title for title in TITLE.findall(section) if title.find("===") < indent]
    chips = (chip for title in titles[::-1] for chip in CHIPS if re.search(CHIPS[chip], title))
    return Script(
        name,
        before.count("\n") + 1,
        next(chips, "a3"),
        text,
        {name: _value(name, sizes) for name in given - {"PWD"}},
        [named.get(n, "0") for n in range(1, max(named, default=0) + 1)],
    )


def _value(name, sizes):
    for size, flag in SIZES.items():
        if re.search(rf"^{size}_size|{flag}.*size", name.lower()):
            return sizes.get(size, "1")
    values = (value for pattern, value in VALUES.items() if re.search(pattern, name.lower()))
    return next(values, f"/{name}")


def _sizes(text, rest_of_page):
    """A template's parallel sizes are in its connector's config, or in its launcher's command."""
    decodes = "kv_consumer" in text
    commands = re.findall(r"launch_online_dp\.py(?:.*\\\n)*.*", rest_of_page)
    launched = [dict(re.findall(r"--(\w+)-size (\d+)", command)) for command in commands]
    least = 2 if "--data-parallel-rank" in text else 1
    distinct = {str(sizes): sizes for sizes in launched if int(sizes.get("dp", 0)) >= least}
    pair = list(distinct.values())[:2]
    sizes = (max if decodes else min)(pair, key=lambda sizes: int(sizes["dp"]), default={})
    own = re.search(rf'"{"decode" if decodes else "prefill"}":\s*\{{[^}}]*', text)
    sizes |= dict(re.findall(r'"(\w+)_size":\s*(\d+)', own[0] if own else ""))
    splits = re.search(r"--decode-context-parallel-size (\d+)", text)
    return sizes | ({"tp": splits[1]} if splits and sizes.get("tp", "1") == "1" else {})


def _pages(line):
    (pin,) = re.findall(r"^vllm-ascend==.*", (PINS / f"ascend-{line}.txt").read_text(), re.M)
    return built_once(f"tutorials-{line}", pin, lambda folder: _download(pin, folder))


def _download(pin, folder):
    """Only the source package has the docs. pip runs its setup.py, to read its version."""
    tools, python = folder.with_name("tools"), ("--python", sys.executable)
    install = ["uv", "pip", "install", "--quiet", "--no-deps", *python, "--target", tools]
    subprocess.run([*install, "--requirements", PINS / "build.txt"], check=True)
    flags = "--quiet", "--no-deps", "--no-build-isolation", "--no-binary=vllm-ascend"
    env = {"PYTHONPATH": tools, "SOC_VERSION": "ascend910b1", "COMPILE_CUSTOM_KERNELS": "0"}
    download = ["pip", *python, "download", *flags, "--dest", tools, pin]
    subprocess.run(download, check=True, env={**os.environ, **env})
    folder.mkdir()
    with tarfile.open(next(tools.glob("vllm_ascend-*.tar.gz"))) as archive:
        for member in archive:
            if re.search(r"/docs/source/tutorials/.*\.md$", member.name):
                (folder / Path(member.name).name).write_bytes(archive.extractfile(member).read())
