"""Lets vLLM's Triton kernels run on CPU tensors, in Triton's interpreter."""

import os


def enable() -> None:
    """Call before vLLM first imports Triton, which reads these once."""
    os.environ["TRITON_INTERPRET"] = "1"
    # vLLM turns Triton off when it finds no driver, unless the devices are hidden on purpose.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
