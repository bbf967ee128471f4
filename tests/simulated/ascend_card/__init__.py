"""An Ascend card made of the CPU, on which vllm-ascend's own worker and runner serve a model."""
