"""Single steps of vllm-ascend's worker, without an engine. Call these in `on_ascend`."""

import importlib
from importlib.util import find_spec

import torch


def start_worker(config):
    """Load the worker's patches, as its constructor does, and form a group of one."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm_ascend.utils import adapt_patch

    adapt_patch()
    torch.npu.current_device = lambda: 0
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, "tcp://127.0.0.1:0", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")


def loaded_projection(config, rotation):
    """The draft's `fc` once it has loaded beside a target that QuaRot has rotated."""
    from safetensors.torch import save_file
    from vllm.compilation.backends import set_model_tag
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    save_file({"global_rotation": rotation}, f"{config.model_config.model}/rotation.safetensors")
    if find_spec(name := "vllm_ascend.patch.worker.patch_draft_quarot"):
        importlib.import_module(name).patch_load_weights(config)  # as their runner does
    draft = config.speculative_config.draft_model_config
    with set_current_vllm_config(config), set_model_tag("eagle_head"):
        model = initialize_model(config, model_config=draft)
        model.load_weights(get_model_loader(config.load_config).get_all_weights(draft, model))
    return model.model.fc.weight.tolist()
