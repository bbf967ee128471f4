"""Has the target write text in vLLM, and keeps each text's tokens and hidden states."""

import argparse
import os
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from vllm_accel.methods.aux_layers import default_ids
from vllm_accel.tools import workload
from vllm_accel.tools.prompt_files import PromptFileError, read_prompts
from vllm_accel.tools.prompts import Prompt

OPENING_TOKENS, LONGEST_PROMPT = 12, 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("folder", type=Path, help="for the states; it must not exist yet")
    parser.add_argument("--prompts", help="a prompt file (default: the target writes its own)")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=96, help="of each text")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists. Remove it, or name another folder.")
    try:
        given = read_prompts(arguments.prompts) if arguments.prompts else []
    except PromptFileError as error:
        parser.error(str(error))

    partial = arguments.folder.with_name(f"{arguments.folder.name}.partial-{os.getpid()}")
    llm = _start(arguments.target, partial, LONGEST_PROMPT + arguments.max_tokens)
    prompts = _openings(llm, given, arguments.texts)
    kept = _write(llm, prompts, temperature=0.7, max_tokens=arguments.max_tokens)
    _write(llm, prompts[:1], max_tokens=2)  # A text's file is written during later steps.
    _keep_only({output.kv_transfer_params["hidden_states_path"] for output in kept}, partial)
    partial.rename(arguments.folder)


def _start(target: str, folder: Path, longest: int) -> Any:
    from transformers import AutoConfig
    from vllm import LLM

    depth = AutoConfig.from_pretrained(target).get_text_config().num_hidden_layers
    # The draft reads three states. The fourth gives the target's own logits, to learn from.
    ids = {"eagle_aux_hidden_state_layer_ids": [*default_ids(depth), depth]}
    return LLM(
        target,
        dtype="bfloat16",
        max_model_len=longest,
        max_num_seqs=32,
        enable_prefix_caching=False,
        speculative_config={
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": ids},
        },
        kv_transfer_config={
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": str(folder)},
        },
    )


def _openings(llm: Any, given: list[Prompt], count: int) -> list[list[int]]:
    tokenizer = llm.get_tokenizer()
    if given:
        return list(islice(cycle(workload.tokenize(given, tokenizer, LONGEST_PROMPT)), count))
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    outputs = _write(llm, [[start]] * count, temperature=1.0, max_tokens=OPENING_TOKENS)
    return [list(output.outputs[0].token_ids) for output in outputs]


def _write(llm: Any, prompts: list[list[int]], **sampling: Any) -> list[Any]:
    from vllm import SamplingParams

    whole = {"kv_transfer_params": {"include_output_tokens": True}}
    seeded = [SamplingParams(seed=n, extra_args=whole, **sampling) for n in range(len(prompts))]
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], seeded)


def _keep_only(paths: set[str], folder: Path) -> None:
    from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector

    for path in paths:  # This waits for the file's writer.
        example_hidden_states_connector.load_hidden_states(path)
    for file in folder.iterdir():
        if str(file) not in paths:
            file.unlink()


if __name__ == "__main__":
    main()
