"""Development tasks. Run one as `./dev TASK [ARGUMENTS]`."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import nox

DEFAULT_LINE, *OLDER_LINES = LINES = ("0.35", "0.23", "0.18")
BETWEEN_LINES = "0.30.0"  # the release that stands for all the others in `./dev test`
PYTHON = "3.11"
VENDORS_PYTHONS = ("3.12", "3.14")
# One for each release line, shared by every task and clone, since each takes about 9 GB.
ENVIRONMENTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-accel/envs")
PYTEST = ("pytest", "--numprocesses=2", "--dist=loadfile", "--durations=15")
RESOLVE = ("uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate", "--python", PYTHON)

nox.options.default_venv_backend = "none"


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
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = sorted(path for path in Path("csrc").rglob("*") if path.is_file())
    session.run("clang-format", "--dry-run", "--Werror", *sources)
    session.run("lint-imports")
    session.run("mypy")


@nox.session
def quick(session: nox.Session) -> None:
    """Run the tests that start no engine, compiler or simulated platform."""
    _enter(session, DEFAULT_LINE)
    session.run(*PYTEST, "-m", "not slow", *session.posargs)


@nox.session
def test(session: nox.Session) -> None:
    """Lint, run every test on the default line, some on the older lines, and one other release."""
    lint(session)
    session.run(*PYTEST, *session.posargs)
    for line in OLDER_LINES:
        _enter(session, line)
        session.run(*PYTEST, "-m", "every_line", *session.posargs)
    # Editable, because uv has just compiled that form for the lines.
    with _scratch() as scratch:
        if not _try_release(session, BETWEEN_LINES, "--editable=.", scratch):
            session.error(f"vLLM {BETWEEN_LINES} fails.")


@nox.session
def vendors(session: nox.Session) -> None:
    """Run the tests that are too long for CI, most of them on the simulated platforms."""
    for line in LINES:
        _enter(session, line)
        chosen = "survey" if line == DEFAULT_LINE else "survey and every_line"
        session.run(*PYTEST, "-m", chosen, *session.posargs)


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
            wanted = "vllm", "--editable=.", "--group=test", f"--excludes={scratch}/excluded.txt"
            pins = f"-cconstraints/host-{DEFAULT_LINE}.txt"
            session.run("uv", "pip", "install", "--quiet", "--python", folder, pins, *wanted)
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
        for version in session.posargs or reversed(known):
            if not _try_release(session, version, str(wheel), scratch):
                failed.append(version)
            session.run(sys.executable, "-m", "tests.releases.table", version, scratch / version)
    if failed:
        session.error(f"These fail, and docs/status.md says why: {' '.join(failed)}")


@nox.session
def pin(session: nox.Session) -> None:
    """Rewrite requirements/ with the newest versions that fit: ./dev pin [LINE...]"""
    between = BETWEEN_LINES.rpartition(".")[0]
    wanted = {line: Path(f"constraints/host-{line}.txt").read_text() for line in LINES}
    wanted[between] = f"vllm=={BETWEEN_LINES}"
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
            f"{version} is no release of vLLM. Name one in full, such as {BETWEEN_LINES}."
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
        # Up to 2 GB of NVIDIA's machine code, which differs for each release.
        Path(folder, "excluded.txt").write_text("flashinfer-cubin")
        yield Path(folder)


def _try_release(session: nox.Session, version: str, project: str, scratch: Path) -> bool:
    """Whether every case passes, in a new environment. The results go to `scratch / version`."""
    folder = scratch / "environment"
    wanted = [project, f"vllm=={version}", f"--excludes={scratch}/excluded.txt"]
    command = [f"{folder}/bin/python", "-m", "tests.releases", version]
    if version == BETWEEN_LINES:
        wanted.append(f"-crequirements/{version.rpartition('.')[0]}.txt")
        command.append("--fresh-server")
    session.run("uv", "venv", "--quiet", "--python", PYTHON, folder)
    session.run("uv", "pip", "install", "--quiet", "--python", folder, *wanted)
    # Bytecode outlives the environment, so that what releases share is compiled once.
    caches = {"PYTHONPYCACHEPREFIX": f"{scratch}/bytecode", "VLLM_CACHE_ROOT": f"{folder}/cache"}
    ended = subprocess.run(command, cwd=scratch, env=os.environ | caches)
    shutil.rmtree(folder)
    return ended.returncode == 0


def _groups(line: str) -> list[str]:
    return ["--group=test", *(["--group=lint"] if line == DEFAULT_LINE else [])]


def _enter(session: nox.Session, line: str) -> None:
    """Bring that line's environment up to date, with this clone in it, and put it on the path."""
    folder = ENVIRONMENTS / line
    if not (folder / "bin/python").exists():
        session.run("uv", "venv", "--quiet", "--clear", "--python", PYTHON, folder)
    install = ["uv", "pip", "install", "--python", str(folder), f"-crequirements/{line}.txt"]
    session.run(*install, "vllm", "--editable=.", *_groups(line))
    os.environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
