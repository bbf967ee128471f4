"""Development tasks. Run one as `./dev TASK [ARGUMENTS]`."""

import os
from pathlib import Path

import nox

DEFAULT_LINE, *OLDER_LINES = LINES = ("0.35", "0.23", "0.18")
PYTHON = "3.11"
# One for each release line, shared by every task and clone, since each takes about 9 GB.
ENVIRONMENTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-accel/envs")
PYTEST = ("pytest", "--numprocesses=2", "--dist=loadfile", "--durations=15")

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
    """Lint, run every test on the default line, and those marked for it on the older lines."""
    lint(session)
    session.run(*PYTEST, *session.posargs)
    for line in OLDER_LINES:
        _enter(session, line)
        session.run(*PYTEST, "-m", "every_line", *session.posargs)


@nox.session
def pin(session: nox.Session) -> None:
    """Rewrite requirements/ with the newest versions that fit each line."""
    for line in LINES:
        resolve = ["uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate"]
        wanted = ["--python", PYTHON, "pyproject.toml", f"constraints/host-{line}.txt"]
        pins = session.run(*resolve, *wanted, *_groups(line), silent=True)
        heading = f"# The development environment for vLLM {line} on Python {PYTHON}."
        partial = Path(f"requirements/{line}.partial")
        partial.write_text(f"{heading} `./dev pin` rewrites this file.\n{pins}")
        partial.rename(partial.with_suffix(".txt"))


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
