"""Graphs, two ranks and async scheduling together, under real traffic on the simulated card."""

from tests.platforms.rocm.deployments import AITER
from tests.simulated.rocm_card.engine import on_card
from tests.support import traffic

# The card has no compiler, and so its piecewise graphs are the breakable ones.
FLAGS = ("-cc.mode=0", "--disable-custom-all-reduce")
ENV = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
ONLY_ATTENTION = {f"VLLM_ROCM_USE_AITER_{part}": "0" for part in ("MOE", "CUSTOM_AR")}
WITH_AITER = traffic.Card(on_card, (*FLAGS, "--dtype=float16"), ENV | AITER | ONLY_ATTENTION)
WITH_TRITON = traffic.Card(on_card, (*FLAGS, "--dtype=float32"), ENV)
