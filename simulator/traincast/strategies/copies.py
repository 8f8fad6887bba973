"""The time to copy gradients into and out of communication buffers, where the trace did not measure it."""

from traincast.collectives.library import CPU_BANDWIDTH
from traincast.devices.catalogue import match_device
from traincast.devices.roofline import SMALL_LAUNCH_S
from traincast.fitted import FITTED
from traincast.workloads.workload import Workload

COPY_EFFICIENCY = 0.75  # share of a GPU's memory bandwidth that a copy kernel reaches
UNKNOWN_GPU_BANDWIDTH = 900e9  # bytes/s; a V100's
KERNEL_S = FITTED["copy/kernel"]


def copy_s(workload: Workload, size: float, tensors: int = 1) -> float:
    """Return the device time to read and write `size` bytes."""
    if workload.on_cpu:
        return 2 * size / CPU_BANDWIDTH + tensors * SMALL_LAUNCH_S
    device = match_device(workload.device)
    bandwidth = device.memory_bandwidth if device else UNKNOWN_GPU_BANDWIDTH
    return 2 * size / (bandwidth * COPY_EFFICIENCY) + tensors * KERNEL_S


def launch_s(workload: Workload, tensors: int) -> float:
    return 0.0 if workload.on_cpu else tensors * SMALL_LAUNCH_S
