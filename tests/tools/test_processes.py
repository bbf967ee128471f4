import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from vllm_accel.tools.processes import ProcessFailure, call


def in_a_process(tmp_path, function, *args, timeout=120):
    variables = {"GIVEN": "yes"}
    return call(function, *args, variables=variables, log=tmp_path / "log", timeout=timeout)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_result_comes_back(tmp_path):
    assert in_a_process(tmp_path, os.getenv, "GIVEN") == "yes"


def test_an_error_comes_back_in_one_line_and_whole_in_the_log(tmp_path):
    with pytest.raises(ProcessFailure, match=r"^Expecting value: line 1"):
        in_a_process(tmp_path, json.loads, "?")
    assert "Traceback" in (tmp_path / "log").read_text()


def test_a_crash_is_named(tmp_path):
    with pytest.raises(ProcessFailure, match=r"it crashed \(Killed\)"):
        in_a_process(tmp_path, signal.raise_signal, signal.SIGKILL)


def test_a_crash_is_seen_while_a_forked_worker_lives_on(tmp_path):
    program = "import os, time\nif os.fork():\n    os._exit(3)\ntime.sleep(1000)"
    with pytest.raises(ProcessFailure, match=r"it crashed \(exit status 3\)"):
        in_a_process(tmp_path, exec, program)


def count_to(last, tell):
    for number in range(last):
        tell(number, "of", last)
    return "done"


def test_a_callback_runs_in_this_process():
    heard = []
    assert call(count_to, 2, callback=lambda *words: heard.append(words)) == "done"
    assert heard == [(0, "of", 2), (1, "of", 2)]


def test_nothing_is_imported_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "a_clone.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    with pytest.raises(ProcessFailure, match="No module named 'a_clone'"):
        in_a_process(tmp_path, exec, "import a_clone")


def test_a_hang_is_ended(tmp_path):
    with pytest.raises(ProcessFailure, match="did not finish in 1 seconds"):
        in_a_process(tmp_path, time.sleep, 1000, timeout=1)


def test_no_worker_outlives_its_trial(tmp_path):
    in_a_process(tmp_path, os.system, f"sleep 1000 & echo $! > {tmp_path}/pid")
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))


def test_a_killed_run_leaves_no_trial_and_no_secret(tmp_path):
    program = (
        "import os, pathlib; from vllm_accel.tools.processes import call\n"
        "call(os.system, 'echo $HF_TOKEN; echo $$ > new; mv new pid; sleep 1000',"
        " variables={}, log=pathlib.Path('log'), timeout=1000)"
    )
    env = {**os.environ, "TMPDIR": str(tmp_path), "HF_TOKEN": "hf_private"}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=env) as run:
        wait_until((tmp_path / "pid").exists)
        run.kill()
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))
    assert not [file for file in tmp_path.iterdir() if "hf_private" in file.read_text()]


def leak(secret):
    print("the key is", secret)
    raise ValueError(f"{secret} is refused")


def test_neither_the_failure_nor_the_log_holds_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    with pytest.raises(ProcessFailure, match=r"^\*\*\* is refused"):
        call(leak, "hf_private", variables={}, log=tmp_path / "log", timeout=60)
    assert "the key is ***" in (tmp_path / "log").read_text()
    assert "hf_private" not in (tmp_path / "log").read_text()
