"""What the host's engines and commands import beyond `preload`, unless a patch waits for it."""

from importlib import import_module

from tests.support import shortcuts

with shortcuts.preloading():
    import_module("tests.support.preload")
    import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
    shortcuts.import_available(
        "vllm.entrypoints.common.cli_args", "vllm.model_executor.models.transformers"
    )
