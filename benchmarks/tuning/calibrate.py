"""Times `vllm-accel calibrate` on the demo's draft, with its ids off by one and with none.

python -m benchmarks.tuning.calibrate
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tuning.models import DRAFT, vllm_accel_json
from vllm_accel.methods.eagle.fields import IDS_KEY


def main() -> int:
    config = json.loads((DRAFT / "config.json").read_text())
    true, missed = config.pop(IDS_KEY), False
    for label, ids in (("off by one", {IDS_KEY: [each - 1 for each in true]}), ("none", {})):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(DRAFT, folder, dirs_exist_ok=True)
            Path(folder, "config.json").write_text(json.dumps(config | ids))
            start = time.perf_counter()
            found = vllm_accel_json("calibrate", Path(folder))
            seconds = time.perf_counter() - start
        ties = [each["aux_layers"] for each in found["candidates"] if each["tied_with_best"]]
        print(f"Ids {label}: {found['aux_layers']} in {seconds:.0f} s; tied for best: {ties}")
        missed |= found["aux_layers"] != true
    return missed


if __name__ == "__main__":
    sys.exit(main())
