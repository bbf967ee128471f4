"""`python -m tests.support_matrix`: fills in the support matrix for the vLLM that is installed."""

import argparse
import json
import sys
import time
from importlib.metadata import version

from filelock import FileLock

import tests.conftest  # noqa: F401  (keeps vLLM to loopback and one thread)
from tests.support.cache import cache_folder
from vllm_accel.methods import support_matrix
from vllm_accel.releases import line_of


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support_matrix", description=__doc__)
    parser.add_argument("architectures", nargs="*", help="run these again (default: the new ones)")
    parser.add_argument("--all", action="store_true", help="run every architecture again")
    parser.add_argument("--text-only", action="store_true", help="leave out multimodal wrappers")
    arguments = parser.parse_args()

    from tests.support_matrix import examine

    examine.prepare()
    registered, line = examine.registered(), line_of(version("vllm"))
    if line is None:
        parser.error(f"vLLM {version('vllm')} is on no line of vllm_accel/releases.py")
    if unknown := set(arguments.architectures) - set(registered):
        parser.error(f"vLLM does not register {', '.join(sorted(unknown))}")
    done = (
        {}
        if arguments.all or not support_matrix.installed()
        else support_matrix.installed().architectures
    )
    names = arguments.architectures or [
        name
        for name, wraps in registered.items()
        if name not in done and not (wraps and arguments.text_only)
    ]
    logs = cache_folder() / f"support-matrix-{line}"
    logs.mkdir(exist_ok=True)
    print(f"Each architecture's log is in {logs}.", file=sys.stderr)
    for name in names:
        began = time.monotonic()
        record = examine.examine(name, logs / f"{name}.log")
        _store(line, name, examine.as_stored(record), registered)
        seconds = time.monotonic() - began
        print(f"{name}: {record.status.value} ({seconds:.0f} s) {record.reason}", flush=True)


def _store(line, name, record, registered):
    """After each architecture, so that a run can be stopped and taken up again."""
    from vllm_accel.runtime.capture.pipeline import RUNNER_RELAYS

    with FileLock(cache_folder() / "support_matrix.lock"):
        lines = json.loads(support_matrix.FILE.read_text())["lines"]
        records = lines.get(line, {}).get("architectures", {}) | {name: record}
        lines[line] = {
            "vllm": version("vllm"),
            "transformers": version("transformers"),
            "pipelines": RUNNER_RELAYS,
            "architectures": {key: records[key] for key in sorted(records) if key in registered},
        }
        lines = dict(sorted(lines.items(), reverse=True))
        scratch = support_matrix.FILE.with_suffix(".tmp")
        scratch.write_text(_one_record_a_line({"lines": lines}) + "\n")
        scratch.replace(support_matrix.FILE)


def _one_record_a_line(value, indent=""):
    if not isinstance(value, dict) or "status" in value:
        return json.dumps(value)
    inner = indent + " "
    items = (f'{inner}"{key}": {_one_record_a_line(value[key], inner)}' for key in value)
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


if __name__ == "__main__":
    main()
