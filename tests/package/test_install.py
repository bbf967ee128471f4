"""The package as users get it: from a wheel or a git URL, outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import drafts, targets

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def output(*command, env=None, cwd=None):
    done = subprocess.run(command, env=os.environ | (env or {}), cwd=cwd, capture_output=True)
    print(done.stdout.decode(), done.stderr.decode())  # for failures
    assert done.returncode == 0
    return done.stdout.decode(), done.stderr.decode()


def install(folder, source, *flags, env=None):
    """The bin folder of a new environment that borrows all but the plugin from this one."""
    output("uv", "venv", "--python", sys.executable, folder)
    output("uv", "pip", "install", "--python", folder, "--no-deps", *flags, source, env=env)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_installing_changes_nothing_else_in_a_vllm_environment(wheel):
    _, plan = output("uv", "pip", "install", "--dry-run", "--python", sys.executable, wheel)
    changes = [line.split()[1] for line in plan.splitlines() if line[:3] in (" + ", " - ")]
    assert changes
    assert all(change.startswith("vllm-accel") for change in changes)


def test_the_demo_runs_from_a_wheel(wheel, tmp_path):
    tools = install(tmp_path / "env", wheel)
    printed, progress = output(
        tools / "vllm-accel", "demo", "--json", "--max-tokens=32", cwd=tmp_path
    )
    result = json.loads(printed)
    assert result["eagle3"]["text"] == result["plain"]["text"]
    assert len(result["plain"]["text"]) > 60
    assert result["plain"]["text"] in progress
    first, second = result["acceptance_by_position"]
    assert 1 > first >= second > 0

    (extension,) = tmp_path.glob("env/lib/*/site-packages/vllm_accel/kernels/host/_native*")
    assert "torch" not in output("readelf", "--dynamic", extension)[0]
    assert not list(tmp_path.glob("env/lib/*/site-packages/patches"))


SERVE_A_TINY_MODEL = """
import json, sys, vllm_accel
sys.path.append(sys.argv[1])
from tests.support import engines, targets
assert vllm_accel.__file__.startswith(sys.prefix), vllm_accel.__file__
target = targets.tiny("llama")
llm = engines.start(target, json.loads(sys.argv[2]))
assert engines.greedy(llm, target.prompts) == target.answers
"""


@pytest.mark.survey
@pytest.mark.parametrize("compiler", ["c++", "no-such-compiler"])
def test_an_install_from_a_git_url_serves_with_or_without_a_compiler(tmp_path, compiler):
    if not (ROOT / ".git").exists():
        pytest.skip("This copy of the source is not a git repository.")
    # uv would reuse a wheel that it built from the same commit.
    flags = ["--reinstall", f"--config-setting=cmake.define.CMAKE_CXX_COMPILER={compiler}"]
    tools = install(tmp_path / "env", f"git+{ROOT.as_uri()}", *flags)
    config = drafts.draft(tmp_path / "draft", targets.tiny("llama")).speculative_config()
    command = [tools / "python", "-c", SERVE_A_TINY_MODEL, ROOT, json.dumps(config)]
    log = "".join(output(*command, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, cwd=tmp_path))
    assert ("runs on torch alone, which is slower" in log) == (compiler == "no-such-compiler")
