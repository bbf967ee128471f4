"""Fakes AMD's management library: eight cards of the architecture in SIMULATED_ROCM_ARCH."""

import os
from enum import Enum


class AmdSmiException(Exception):
    pass


class AmdSmiMemoryType(Enum):
    VRAM = 0


def amdsmi_init():
    pass


def amdsmi_shut_down():
    pass


def amdsmi_get_processor_handles():
    return list(range(8)) if os.environ["SIMULATED_ROCM_ARCH"] else []


def amdsmi_get_gpu_asic_info(handle):
    arch = os.environ["SIMULATED_ROCM_ARCH"]
    return {"target_graphics_version": arch, "market_name": f"AMD {arch}", "device_id": "0x0"}


def amdsmi_get_gpu_memory_total(handle, kind):
    return 192 << 30


def amdsmi_get_gpu_device_uuid(handle):
    return f"card-{handle}"


def amdsmi_topo_get_link_type(one, other):
    return {"hops": 1, "type": 2}


def amdsmi_topo_get_numa_node_number(handle):
    return 0
