import ast
import subprocess
import sys

from tests.support.generated import ROOT
from vllm_accel.patching.registry import registry
from vllm_accel.releases import LINES

FILES = sorted(file for file in (ROOT / "patches").glob("*.py") if file.stem != "__init__")


def test_each_file_is_one_patch_that_declares_itself():
    patches = registry().patches
    assert [patch.name for patch in patches] == [file.stem.replace("_", "-") for file in FILES]
    for patch in patches:
        assert patch.why.endswith("."), patch.name
        assert patch.removable, patch.name
        assert patch.touches, patch.name
        assert set() < set(patch.tested_on) <= set(LINES), patch.name
        assert patch.upstream.startswith("https://"), patch.name


def test_no_patch_imports_another():
    for file in FILES:
        nodes = ast.walk(ast.parse(file.read_text()))
        imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
        assert not [line for line in imports if "patches" in line or "from ." in line], file.name


def test_installing_the_patches_imports_nothing_heavy():
    program = (
        "import sys, vllm_accel.plugin\n"
        "from vllm_accel.patching.registry import registry\n"
        "registry().install()\n"
        "print(sorted({'torch', 'vllm', 'numpy', 'transformers', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
