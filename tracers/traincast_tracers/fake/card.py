"""The properties of the fake GPU, as `torch.cuda.get_device_properties` gives a real one's."""

import uuid
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

# What `traincast trace --device` hands over from its catalogue. Ampere is the first with bf16 and TF32.
A100 = {
    "name": "NVIDIA A100",
    "capability": 80,
    "sms": 108,
    "memory_bytes": 80 * 2**30,
    "memory_bandwidth": 2039e9,
    "fp32_flops": 19.5e12,
}
BUS_BITS = 5120  # of five HBM stacks; the memory's clock is set to give the card's bandwidth on such a bus
# From each compute capability on: a multiprocessor's fp32 lanes, threads and KiB of shared memory (the CUDA
# programming guide's tables), and the MiB of L2 cache of its largest chip.
_GENERATIONS = {
    0: (128, 2048, 96, 3),
    70: (64, 2048, 96, 6),
    75: (64, 1024, 64, 4),
    80: (64, 2048, 164, 40),
    86: (128, 1536, 100, 6),
    89: (128, 1536, 100, 96),
    90: (128, 2048, 228, 50),
    100: (128, 2048, 228, 126),
    120: (128, 1536, 100, 96),
}


def properties_of(gpu: Mapping[str, Any] | None) -> SimpleNamespace:
    sheet: dict[str, Any] = A100 | {key: value for key, value in (gpu or {}).items() if value}
    capability = sheet["capability"]
    lanes, threads, shared_kib, cache_mib = _GENERATIONS[max(first for first in _GENERATIONS if first <= capability)]
    return SimpleNamespace(
        name=sheet["name"],
        gcnArchName=sheet["name"],
        major=capability // 10,
        minor=capability % 10,
        total_memory=sheet["memory_bytes"],
        multi_processor_count=sheet["sms"],
        clock_rate=round(sheet["fp32_flops"] / (2 * lanes * sheet["sms"]) / 1e3),  # kHz
        memory_clock_rate=round(sheet["memory_bandwidth"] * 4 / BUS_BITS / 1e3),
        memory_bus_width=BUS_BITS,
        L2_cache_size=cache_mib * 2**20,
        max_threads_per_multi_processor=threads,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=(shared_kib - (capability >= 80)) * 1024,
        shared_memory_per_multiprocessor=shared_kib * 1024,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
        uuid=uuid.UUID(int=0),
    )
