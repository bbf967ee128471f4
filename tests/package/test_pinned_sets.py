import re
from importlib.metadata import metadata, requires, version

import pytest
from packaging.requirements import Requirement

from tests.support.generated import ROOT, assert_generated
from vllm_accel import releases
from vllm_accel.releases import LINES, PINNED_SETS

PAGE = "docs/install.md"
VENDORS = ("ascend", "rocm", "host")


def file_of(pinned):
    return f"constraints/{pinned.vendor}-{pinned.line}.txt"


def test_every_device_has_one_set_and_one_file_for_each_line():
    expected = sorted({file_of(releases.pinned_set(v, line)) for v in VENDORS for line in LINES})
    assert sorted(map(file_of, PINNED_SETS)) == expected
    assert sorted(f"constraints/{f.name}" for f in (ROOT / "constraints").iterdir()) == expected


@pytest.mark.parametrize("pinned", PINNED_SETS, ids=file_of)
def test_generated_constraints(pinned):
    lines = ["# Generated from vllm_accel/releases.py."]
    lines += [f"# Needs {n} {pinned.pins[n][0]}." for n in releases.TOOLKITS if n in pinned.pins]
    lines += [str(Requirement(requirement)) for requirement in pinned.requirements()]
    assert_generated(file_of(pinned), "\n".join(lines) + "\n")


def test_the_install_pages_commands_use_the_default_sets():
    commands = (ROOT / PAGE).read_text().partition("## Pinned sets")[0]
    defaults = [releases.pinned_set(vendor) for vendor in VENDORS]
    assert set(re.findall(r"FROM ([^\s`]+)", commands)) == {s.image for s in defaults if s.image}
    assert set(re.findall(r"-c (\S+)", commands)) == set(map(file_of, defaults))
    ascend = releases.pinned_set("ascend").pins
    assert re.findall(r"--branch v(\S+)", commands) == [*ascend["vllm"], *ascend["vllm-ascend"]]


@pytest.mark.every_line
def test_the_host_set_is_what_this_vllm_requires():
    pinned = releases.pinned_set("host", releases.line_of(version("vllm")))
    assert pinned.pins["vllm"] == (version("vllm"),)
    assert f"torch=={pinned.pins['torch'][0]}" in requires("vllm")


def test_installing_us_cannot_replace_a_vendors_build():
    always = {Requirement(r).name for r in requires("vllm-accel") if not Requirement(r).marker}
    assert not always & {name for pinned in PINNED_SETS for name in pinned.pins}
    assert not {"ascend", "rocm"} & set(metadata("vllm-accel").get_all("Provides-Extra"))


def test_the_host_extra_installs_the_default_line():
    [vllm, _] = releases.pinned_set("host").requirements()
    assert f'host = ["{vllm}"]' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("text", "line", "on_rocm", "on_ascend"),
    [
        ("0.36.0", "0.36", "0.36", "0.35"),
        ("0.35.0", "0.35", "0.35", "0.35"),
        ("0.18.0+rocm700", "0.18", "0.18", "0.18"),
        ("0.23.1rc1.dev300+g29e5d1020.rocm721", "0.23", "0.23", "0.23"),
        ("0.25.1+empty", None, "0.35", "0.35"),
        ("0.19.1", None, "0.23", "0.23"),
        ("0.11.0", None, "0.18", "0.18"),
        ("0.99.0", None, "0.36", "0.35"),
        ("0.1.dev1+g5e40263c3.empty", None, "0.36", "0.35"),
        ("dev", None, "0.36", "0.35"),
    ],
)
def test_vendor_version_strings(text, line, on_rocm, on_ascend):
    assert releases.line_of(text) == line
    assert releases.pinned_set("rocm", text).line == on_rocm
    assert releases.pinned_set("ascend", text).line == on_ascend


def test_only_ascend_is_told_to_install_an_older_vllm():
    assert "install that with vLLM 0.35.0" in releases.downgrade_advice("ascend", "0.36.0")
    assert releases.downgrade_advice("ascend", "0.35.0+empty") is None
    assert releases.downgrade_advice("rocm", "0.99.0") is None
