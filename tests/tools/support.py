"""What the tests of watch, calibrate and tune share."""

import json
import shutil
from pathlib import Path

import vllm_accel
from tests.support.targets import VOCABULARY

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_DRAFT = Path(vllm_accel.__file__).with_name("demo_draft")
TRUE_LAYERS = [5, 18, 28]
IDS = "eagle_aux_hidden_state_layer_ids"


def relabelled(folder, ids):
    """SmolLM2's draft with other ids, or none."""
    shutil.copytree(SMOL_DRAFT, folder)
    config = json.loads((folder / "config.json").read_text())
    del config[IDS]
    (folder / "config.json").write_text(json.dumps(config | ({IDS: ids} if ids else {})))
    return folder


def tiny_flags(folder):
    """`vllm serve` flags for a tiny target, with a tokenizer for which "7 12" is tokens 7, 12."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    # Without one, vLLM waits two seconds and looks again.
    (folder / "config.json").write_text('{"model_type": "llama"}')
    sizes = "--max-model-len", "128", "--kv-cache-memory-bytes", str(32 << 20)
    return ["--tokenizer", str(folder), "--dtype", "float32", *sizes]
