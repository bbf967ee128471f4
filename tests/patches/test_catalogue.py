import ast
import subprocess
import sys

from packaging.version import Version

from tests.releases import table
from tests.support.generated import ROOT
from vllm_accel.findings import Consequence
from vllm_accel.patching.registry import registry

FILES = sorted(file for file in (ROOT / "patches").glob("*.py") if file.stem != "__init__")


def test_each_file_is_one_patch_that_declares_itself():
    patches = registry().patches
    assert [patch.name for patch in patches] == [file.stem.replace("_", "-") for file in FILES]
    for patch in patches:
        assert patch.why.endswith("."), patch.name
        assert patch.kind != "fix" or isinstance(patch.without, Consequence), patch.name
        assert patch.upstream.startswith("https://"), patch.name


def test_each_patch_states_the_releases_on_which_it_was_seen_to_apply():
    rows = table.load()
    for patch in registry().patches:
        applied = [version for version, row in rows.items() if patch.name in row["applied"]]
        if applied:
            stated = [version for version in rows if Version(version) in patch.releases]
            assert applied == stated, patch.name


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
