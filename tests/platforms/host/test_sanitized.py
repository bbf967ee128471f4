"""The kernel tests again, on a build under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import nanobind
import pytest

ROOT = Path(__file__).parents[3]

RUN_ON_THAT_BUILD = """
import sys, pytest, _native, vllm_accel.kernels.host as package
package._native = sys.modules[f"{package.__name__}._native"] = _native
sys.exit(pytest.main(["-q", "--capture=sys", "-k", "not without", sys.argv[1]]))
"""


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.slow
@pytest.mark.survey
def test_no_kernel_reads_out_of_bounds_or_is_undefined(tmp_path):
    options = {
        "ACCEL_SANITIZE": "ON",
        "CMAKE_CXX_COMPILER": "g++",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *defines], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    assert b"__asan_report_load" in next(tmp_path.glob("_native*.so")).read_bytes()

    env = {
        # ASan must find the C++ library already loaded, or it cannot pass exceptions on.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit.
        "PYTHONPATH": str(tmp_path),
    }
    command = [sys.executable, "-c", RUN_ON_THAT_BUILD, Path(__file__).with_name("test_kernels.py")]
    assert subprocess.run(command, env=os.environ | env, cwd=ROOT).returncode == 0
