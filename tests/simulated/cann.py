"""Stand-ins for the CANN libraries: enough for torch_npu to load, and nothing runs on them."""

import subprocess
from pathlib import Path

EMPTY_LIBRARIES = "acl_op_compiler acl_tdt_channel ascend_protobuf atb fmk_parser ge_runner graph"
NO_DEVICE = 100000  # any code but 0 is an error to ACL's callers

# torch_npu is built for CPU torch. Beside CUDA torch it aborts on registering allocator settings
# that CUDA has registered, so a library that loads just before it makes torch forget those.
FORGET_CUDA_SETTINGS = """
#include <c10/core/AllocatorConfig.h>
__attribute__((constructor)) static void forget() {
  c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys().clear();
}
"""

# Bindings to the device that come with CANN, and that vllm-ascend imports as it loads.
BINDINGS = ("acl/__init__.py", "acl/rt.py", "fla_npu/ops/ascendc.py")
BINDING = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def needs_a_device(*args, **kwargs):
        raise NotImplementedError(f"{__name__}.{name} needs an NPU")

    return needs_a_device
"""


def write_bindings(folder: Path) -> None:
    for name in BINDINGS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(BINDING)


def build_stubs(torch_npu: Path, torch: Path, folder: Path) -> None:
    """Define whatever torch_npu's libraries need and nothing installed supplies."""
    libraries = list(torch_npu.rglob("*.so"))
    suppliers = [*libraries, *torch.glob("lib/libtorch_[cp][py]*.so"), torch / "lib/libc10.so"]
    missing = _symbols(libraries, "--undefined-only") - _symbols(suppliers, "--defined-only")
    stubs = [
        f"long {name}(void) {{ return {_result(name)}; }}"
        for name in sorted(missing)
        # Versioned names are the C and C++ runtimes', and the rest are the interpreter's.
        if "@" not in name and not name.startswith(("Py", "_Py", "__", "_ITM"))
    ]
    folder.mkdir()
    _compile("\n".join(stubs), folder / "libascendcl.so")
    _compile(
        FORGET_CUDA_SETTINGS,
        folder / "libhccl.so",
        "-std=c++20",
        f"-I{torch / 'include'}",
        f"-L{torch / 'lib'}",
        "-lc10",
        language="c++",
    )
    for name in EMPTY_LIBRARIES.split():
        _compile("", folder / f"lib{name}.so")


def _result(name: str) -> int:
    returns_pointer = name.startswith("_Z") or any(
        word in name for word in ("ErrMsg", "SocName", "Create")
    )
    return 0 if returns_pointer else NO_DEVICE


def _symbols(libraries: list[Path], which: str) -> set[str]:
    listing = subprocess.run(
        ["nm", "--dynamic", which, *libraries], check=True, capture_output=True, text=True
    )
    rows = (line.split() for line in listing.stdout.splitlines())
    return {row[-1] for row in rows if len(row) > 1 and row[-2] != "w"}


def _compile(source: str, library: Path, *flags: str, language: str = "c") -> None:
    command = ["cc", "-shared", "-fPIC", "-w", "-x", language, "-", "-o", library, *flags]
    subprocess.run(command, input=source, text=True, check=True)
