"""What vLLM imports that does not depend on the platform."""

import sys

from tests.support import shortcuts

with shortcuts.preloading():
    shortcuts.import_libraries()

# The vendors' builds of vLLM lack this CUDA extension, which PyPI's cannot load without a driver.
sys.modules["vllm.cumem_allocator"] = None
