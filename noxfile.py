"""Development tasks. Run one as `./dev TASK [ARGUMENTS]`."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import nox
from packaging.version import Version

_HOST_PINS = Path(__file__).with_name("constraints").glob("host-*.txt")
LINES = sorted((path.stem.removeprefix("host-") for path in _HOST_PINS), key=Version, reverse=True)
DEFAULT_LINE = LINES[0]
PYTHON = "3.11"
VENDORS_PYTHONS = ("3.12", "3.14")
# One for each release line, shared by every task and clone, since each takes about 9 GB.
ENVIRONMENTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-accel/envs")
# tests/conftest.py puts the longest files first, and xdist must keep that order.
PYTEST = ("pytest", "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder")
PROJECT = "--requirements=requirements/project.txt"
NO_TEST_SELECTED = 5  # pytest's exit status
INSTALL = ("uv", "pip", "install", "--quiet", "--excludes=requirements/excluded.txt", "--python")
RESOLVE = ("uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate", "--python", PYTHON)

nox.options.default_venv_backend = "none"

Command = Sequence[str | Path]


@dataclass
class Part:
    """The outcome of one part of a test run."""

    name: str
    seconds: float
    passed: bool
    output: str
    """What it printed, if it ran in the background."""
    failed_tests: list[str] = field(default_factory=list)


@nox.session
def demo(session: nox.Session) -> None:
    """Stream a real model's answer with and without Eagle3."""
    _enter(session, DEFAULT_LINE)
    session.run("vllm-accel", "demo", *session.posargs)


@nox.session
def run(session: nox.Session) -> None:
    """Run any command in an environment: ./dev run [LINE] COMMAND..."""
    line, *command = session.posargs or [""]
    if line not in LINES:
        line, command = DEFAULT_LINE, session.posargs
    if not command:
        session.error("Name a command, such as: ./dev run vllm-accel doctor")
    _enter(session, line)
    session.chdir(session.invoked_from)
    session.run(*command)


@nox.session
def draft(session: nox.Session) -> None:
    """Train, check, calibrate and try a draft: ./dev draft TARGET FOLDER [collect's flags]"""
    if len(session.posargs) < 2:
        session.error("Name a model and a folder: ./dev draft openai-community/gpt2 gpt2-eagle3")
    target, name, *flags = session.posargs
    folder = Path(session.invoked_from, name)
    states, trained = folder / "states", folder / "draft"
    _enter(session, DEFAULT_LINE)
    # speculators needs an older transformers than vLLM's, so only its own step sees it.
    overlay = ENVIRONMENTS / "training"
    install = ["uv", "pip", "install", "--no-deps", "-rrequirements/training.txt"]
    session.run(*install, "--python", ENVIRONMENTS / DEFAULT_LINE, "--target", overlay)

    session.env["PYTHONPATH"] = str(Path.cwd())
    session.chdir(session.invoked_from)
    if not states.exists():
        session.run("python", "-m", "recipes.draft.collect", target, states, *flags)
    if not trained.exists():
        with_overlay = {"PYTHONPATH": f"{overlay}{os.pathsep}{session.env['PYTHONPATH']}"}
        session.run(
            "python", "-m", "recipes.draft.train", target, states, trained, env=with_overlay
        )
    session.run("vllm-accel", "check", target, "--draft", trained)
    session.run("vllm-accel", "calibrate", target, "--draft", trained)
    session.run("python", "-m", "recipes.draft.try_out", target, trained)


@nox.session
def wheels(session: nox.Session) -> None:
    """Build a pure-Python wheel, with its dependencies beside it: ./dev wheels [FOLDER]"""
    folder = Path(session.invoked_from, *session.posargs[:1] or ["wheels"])
    with TemporaryDirectory() as scratch:
        session.run("uv", "build", "--quiet", "--wheel", "-Cwheel.cmake=false", "-o", scratch)
        anywhere = "--only-binary=:all:", "--platform=any", "--abi=none", "--python-version=3.10"
        pins = f"-crequirements/{DEFAULT_LINE}.txt"
        download = sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder
        session.run(*download, *anywhere, pins, *Path(scratch).glob("*.whl"))


@nox.session
def lint(session: nox.Session) -> None:
    """Check format, types and imports."""
    _enter(session, DEFAULT_LINE)
    for command in _lint_commands():
        session.run(*command)


@nox.session
def quick(session: nox.Session) -> None:
    """Run the tests that start no engine, compiler or simulated platform."""
    _enter(session, DEFAULT_LINE)
    session.run(*PYTEST, "-m", "not slow", *session.posargs)


@nox.session
def test(session: nox.Session) -> None:
    """Lint, and run CI's share of the tests on each line: ./dev test [LINE] [pytest's flags]"""
    _test_lines(session, "--share=ci")


@nox.session
def full(session: nox.Session) -> None:
    """Lint, and run every test on each line that it fits: ./dev full [LINE] [pytest's flags]"""
    _test_lines(session, "--share=full")


@nox.session
def vendors(session: nox.Session) -> None:
    """Run graphs and two ranks on both simulated cards: ./dev vendors [LINE] [pytest's flags]"""
    # An engine on two ranks keeps both cores busy.
    _test_lines(session, "--share=full", "--numprocesses=0", "-k=in_traffic or model_classes")


@nox.session
def pythons(session: nox.Session) -> None:
    """Run the quick tests on the Pythons of the vendors' images: ./dev pythons [VERSION...]"""
    for version in session.posargs or VENDORS_PYTHONS:
        with _scratch() as scratch:
            python, folder = version, scratch / "environment"
            absent = subprocess.run(
                ["uv", "python", "find", version], capture_output=True
            ).returncode
            if absent and shutil.which("micromamba"):  # Otherwise uv downloads it.
                create = "micromamba", "create", "-qy", "-c", "conda-forge", "-p", scratch / "conda"
                session.run(*create, f"python={version}")
                python = f"{scratch}/conda/bin/python"
            session.run("uv", "venv", "--quiet", "--python", python, folder)
            pins = f"-cconstraints/host-{DEFAULT_LINE}.txt"
            session.run(*INSTALL, folder, pins, "vllm", PROJECT, "--group=test")
            path = {"PATH": f"{folder}/bin{os.pathsep}{os.environ['PATH']}"}
            session.run(f"{folder}/bin/python", "-m", *PYTEST, "-m", "not slow", env=path)


@nox.session
def releases(session: nox.Session) -> None:
    """Try releases of vLLM, and update docs/status.md: ./dev releases [VERSION...]"""
    known = json.loads(Path("tests/releases/results.json").read_text())["releases"]
    for version in session.posargs:
        _require_release(session, version)
    failed = []
    with _scratch() as scratch:
        session.run("uv", "build", "--quiet", "--wheel", "--python", PYTHON, "--out-dir", scratch)
        [wheel] = scratch.glob("*.whl")
        for place, version in enumerate(session.posargs or reversed(known)):
            if not _try_release(session, version, wheel, scratch, fresh_server=place == 0):
                failed.append(version)
            session.run(sys.executable, "-m", "tests.releases.table", version, scratch / version)
    if failed:
        session.error(f"These fail, and docs/status.md says why: {' '.join(failed)}")


@nox.session
def pin(session: nox.Session) -> None:
    """Rewrite requirements/ with the newest versions that fit: ./dev pin [LINE...]"""
    wanted = {line: Path(f"constraints/host-{line}.txt").read_text() for line in LINES}
    if unknown := set(session.posargs) - wanted.keys():
        session.error(f"There are pins for {', '.join(wanted)}, and not for {min(unknown)}.")
    for line in session.posargs or wanted:
        command = [*RESOLVE, "pyproject.toml", "-", *_groups(line)]
        pins = subprocess.check_output(command, input=wanted[line], text=True)
        heading = f"# The development environment for vLLM {line} on Python {PYTHON}."
        partial = Path(f"requirements/{line}.partial")
        partial.write_text(f"{heading} `./dev pin` rewrites this file.\n{pins}")
        partial.rename(partial.with_suffix(".txt"))


def _require_release(session: nox.Session, version: str) -> None:
    if not re.fullmatch(r"\d+\.\d+\.\d+[\w.]*", version):
        session.error(
            f"{version} is no release of vLLM. Name one in full, such as {DEFAULT_LINE}.0."
        )
    command, wanted = [*RESOLVE, "--no-deps", "-"], f"vllm=={version}"
    if subprocess.run(command, input=wanted, text=True, stdout=subprocess.DEVNULL).returncode:
        session.error(f"{version} is no release of vLLM, or the package index cannot be reached.")


@contextmanager
def _scratch() -> Iterator[Path]:
    """On the disk of uv's cache, so that an environment in it is made of links."""
    ENVIRONMENTS.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="releases-", dir=ENVIRONMENTS) as folder:
        shutil.copytree("tests", Path(folder, "tests"))  # Beside the source they would import it.
        yield Path(folder)


def _try_release(
    session: nox.Session, version: str, wheel: Path, scratch: Path, fresh_server: bool
) -> bool:
    """Whether every case passes, in a new environment. The results go to `scratch / version`."""
    folder = scratch / "environment"
    command = [f"{folder}/bin/python", "-m", "tests.releases", version]
    if fresh_server:
        command.append("--fresh-server")
    session.run("uv", "venv", "--quiet", "--python", PYTHON, folder)
    session.run(*INSTALL, folder, wheel, f"vllm=={version}")
    # Bytecode outlives the environment, so that what releases share is compiled once.
    caches = {"PYTHONPYCACHEPREFIX": f"{scratch}/bytecode", "VLLM_CACHE_ROOT": f"{folder}/cache"}
    ended = subprocess.run(command, cwd=scratch, env=os.environ | caches)
    shutil.rmtree(folder)
    return ended.returncode == 0


def _groups(line: str) -> list[str]:
    return ["--group=test", *(["--group=lint"] if line == DEFAULT_LINE else [])]


def _install_commands(line: str) -> Iterator[Command]:
    """Bring that line's environment up to date, with this clone in it."""
    folder = ENVIRONMENTS / line
    if not (folder / "bin/python").exists():
        yield "uv", "venv", "--quiet", "--clear", "--python", PYTHON, folder
    yield *INSTALL, folder, f"-crequirements/{line}.txt", "vllm", PROJECT, *_groups(line)


def _lint_commands() -> Iterator[Command]:
    sources = sorted(path for path in Path("csrc").rglob("*") if path.is_file())
    yield "ruff", "check"
    yield "ruff", "format", "--check"
    yield "clang-format", "--dry-run", "--Werror", *sources
    yield ("lint-imports",)
    yield ("mypy",)


def _path_with(line: str) -> str:
    return f"{ENVIRONMENTS / line / 'bin'}{os.pathsep}{os.environ['PATH']}"


def _enter(session: nox.Session, line: str) -> None:
    """Install that line's environment, and put it on the path."""
    for command in _install_commands(line):
        session.run(*command)
    os.environ["PATH"] = _path_with(line)


def _run_part(
    name: str,
    line: str,
    commands: Iterable[Command],
    background: bool = True,
    success_codes: Sequence[int] = (0,),
) -> Part:
    """Run all the commands in that line's environment, even after one has failed."""
    started, env = time.monotonic(), os.environ | {"PATH": _path_with(line)}
    out = subprocess.PIPE if background else None
    ended = [
        subprocess.run(command, env=env, stdout=out, stderr=subprocess.STDOUT, text=True)
        for command in commands
    ]
    passed = all(process.returncode in success_codes for process in ended)
    output = "".join(process.stdout or "" for process in ended)
    return Part(name, time.monotonic() - started, passed, output)


def _run_tests(line: str, share: str, flags: Sequence[str]) -> Part:
    success_codes = (0, NO_TEST_SELECTED) if flags else (0,)
    with TemporaryDirectory() as cache:
        command = *PYTEST, share, "--durations=25", f"--override-ini=cache_dir={cache}", *flags
        part = _run_part(
            f"tests on {line}", line, [command], background=False, success_codes=success_codes
        )
        if (failures := Path(cache, "v/cache/lastfailed")).exists():
            part.failed_tests = list(json.loads(failures.read_text()))
    return part


def _test_lines(session: nox.Session, share: str, *chosen: str) -> None:
    """Test one line after the other, while lint and the later installs run in the background."""
    lines, flags = LINES, session.posargs
    if flags and flags[0] in LINES:
        lines, flags = flags[:1], flags[1:]
    started, parts = time.monotonic(), []
    session.log(f"Installing in {ENVIRONMENTS}")
    with ThreadPoolExecutor(max_workers=1) as background:
        # Every line needs the default one, whose transformers builds the tiny checkpoints.
        installs = {
            line: background.submit(_run_part, f"install {line}", line, _install_commands(line))
            for line in dict.fromkeys([DEFAULT_LINE, *lines])
        }
        linting = background.submit(_run_part, "lint", DEFAULT_LINE, _lint_commands())
        for line, install in installs.items():
            parts.append(install.result())
            if install.result().passed and line in lines:
                session.log(f"Testing on vLLM {line}")
                parts.append(_run_tests(line, share, [*chosen, *flags]))
        parts.append(linting.result())
    _report(session, parts, time.monotonic() - started)


def _report(session: nox.Session, parts: list[Part], seconds: float) -> None:
    failed = [part for part in parts if not part.passed]
    for part in failed:
        print(f"\nFailed in {part.name}:", part.output, *part.failed_tests, sep="\n")
    print()
    for part in parts:
        print(f"{part.name:<16}{part.seconds / 60:5.1f} min  {'ok' if part.passed else 'FAILED'}")
    print(f"{'in all':<16}{seconds / 60:5.1f} min, since some parts overlap", flush=True)
    if failed:
        session.error(f"These parts failed: {', '.join(part.name for part in failed)}.")
