"""Small engines on the host platform. Call these in an `isolated` process."""

import os

from tests.support.targets import NEW_TOKENS

SMALL = {
    "dtype": "float32",
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,  # so the longest reference prompt is prefilled in chunks
    "kv_cache_memory_bytes": 16 << 20,
    "skip_tokenizer_init": True,
}


def inspect_models_in_process():
    """Spare the 15 s process that vLLM starts for each architecture that it has not cached."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def start(target, speculative_config=None, **engine_args):
    """A `vllm.LLM` for a tiny target."""
    import torch
    from vllm import LLM

    # Tensors this small gain nothing from threads, and on a busy machine they spin for seconds.
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))
    inspect_models_in_process()
    engine_args = SMALL | target.engine_args | engine_args
    return LLM(str(target.path), speculative_config=speculative_config, **engine_args)


def route_in_float32(model):
    """0.18 rounds DeepSeek's router logits to bfloat16, even in a float32 model."""
    import torch

    for module in model.modules():
        if getattr(module, "out_dtype", None) is torch.bfloat16:
            module.out_dtype = torch.float32


def greedy(llm, prompts, new_tokens=NEW_TOKENS):
    """The new token ids for each prompt, generated in one batch."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]
