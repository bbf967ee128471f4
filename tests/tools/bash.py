"""What bash itself passes to `vllm` in a script, with no other program able to run."""

import re
import shutil
import subprocess
from tempfile import TemporaryFile

# A restricted shell cannot change PATH, name a program by its path, or write a file.
PRELUDE = """
vllm() { printf '%s\\0' "$@" '<words end>' >&$RESULT
  for name in $(compgen -e); do printf '%s=%s\\0' "$name" "${!name}" >&$RESULT; done
  printf '<end>\\0' >&$RESULT; }
exec() { "$@"; }; nohup() { "$@"; }
command_not_found_handle() { :; }; source() { :; }; cd() { :; }
python3() { echo /; }
set() { case $1 in -a) builtin set -a;; esac; }
trap wait DEBUG
enable -n kill ulimit
builtin set -r
"""
OWN = {"PATH", "PWD", "SHLVL", "RESULT", "_"}


def started(script, environment=(), arguments=()):
    """Return the first server's words after `vllm`, and its variables. None if there is none."""
    # A here-string stands where a file would be written, since it has the same grammar.
    script = re.sub(r"(?<=\s)>>? ", "<<< ", script)
    with TemporaryFile("w+") as result:
        subprocess.run(
            [shutil.which("bash"), "--norc", "-c", PRELUDE + script, "launch.sh", *arguments],
            env={**dict(environment), "PATH": "/nonexistent", "RESULT": str(result.fileno())},
            pass_fds=[result.fileno()],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=20,
            check=False,
        )
        result.seek(0)
        first, ended, _ = result.read().partition("\0<end>\0")
    if not ended:
        return None
    words, variables = (part.split("\0") for part in first.split("\0<words end>\0"))
    pairs = dict(variable.split("=", 1) for variable in variables)
    return words, {name: value for name, value in pairs.items() if name not in OWN}
