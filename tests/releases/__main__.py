"""Runs the cases on the installed vLLM."""

import argparse
import io
import json
import re
import sys
import time
import traceback
from contextlib import redirect_stdout
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import tests.support.environment  # noqa: F401
from tests.releases import cases
from tests.releases.table import CASES
from tests.support.isolated import isolated

LONGEST_CAUSE = 300


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="the JSON file to write")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--fresh-server", action="store_true", help="start it, and do not fork it")
    arguments = parser.parse_args()
    row = {name: version(name) for name in ("torch", "transformers")}
    row |= {"applied": [], "failures": {}}
    with TemporaryDirectory() as folder:
        for name, case in _cases(Path(folder), row, arguments.fresh_server).items():
            if name in arguments.only:
                _run(name, case, row["failures"])
    arguments.result.write_text(json.dumps(row))
    return bool(row["failures"])


def _cases(folder, row, fresh):
    report = cache(cases.doctor)
    drafts = cache(partial(isolated, cases.write_drafts, folder))

    def doctor():
        assert report()["status"] == 0, " ".join(report()["problems"])

    def patches():
        found = report()["patches"]
        row["applied"] = [each["name"] for each in found if each["state"] == "applied"]
        # Only vllm-ascend's modules are absent, so only their patches may wait.
        unfit = [
            "{name} is {state}: {reason}.".format(**each)
            for each in found
            if each["state"] not in ("applied", "not needed")
            and not (each["state"] == "waiting" and each["name"].startswith("ascend-"))
        ]
        assert not unfit, " ".join(unfit)

    def check(device):
        isolated(cases.check, drafts()["llama"], device)

    def eagle3(name):
        isolated(cases.eagle3, name, drafts()[name])

    return {
        "doctor": doctor,
        "patches": patches,
        **{device: partial(check, device) for device in cases.DEVICES},
        "Llama": partial(eagle3, "llama"),
        "MLA": partial(eagle3, "deepseek-v3"),
        "GPT-2": partial(isolated, cases.hooked, folder),
        "serve": lambda: isolated(cases.server, drafts()["llama"], forked=not fresh),
    }


def _run(name, case, failures):
    log, started = io.StringIO(), time.monotonic()
    try:
        with redirect_stdout(log):
            case()
    except Exception as error:
        print(log.getvalue()[-8000:], traceback.format_exc(), sep="\n")
        last_line = [type(error).__name__, *str(error).strip().splitlines()][-1]
        # The cause is published, and this machine's folders are no part of it.
        failures[name] = re.sub(r"(?<![\w/])/[\w./-]+/", "", last_line)[:LONGEST_CAUSE]
    outcome = f"FAILED: {failures[name]}" if name in failures else "passed"
    print(f"{version('vllm')} {name} ({time.monotonic() - started:.0f} s) {outcome}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
