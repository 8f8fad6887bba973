"""How far each way of moving a step may be off: standard deviations of the logarithm of its time.

Those marked measured are the `rms log` column of `python -m benchmarks.devices`. Several add in quadrature.
"""

from traincast.devices.roofline import Roofline
from traincast.fitted import FITTED
from traincast.workloads.resize import Growth

LEARNED = FITTED["error/learned"]
PRECISION = FITTED["error/precision"]
BETWEEN_BATCHES = FITTED["error/between-batches"]
BETWEEN_IMAGES = FITTED["error/between-images"]
SOFTWARE = FITTED["error/software"]
UNPINNED = FITTED["error/unpinned"]
UNMEASURED_KERNELS = FITTED["error/unmeasured-kernels"]
VARIANT = 0.05  # assumed: between two variants of one GPU, such as its PCIe and SXM boards
RESIZED = 0.1  # assumed: another batch or image size, from one step with known FLOPs and bytes

_SHEET, _SHEET_TENSOR_CORES = FITTED["error/sheet"], FITTED["error/sheet-tensor-cores"]
_CHECKED_ARCHITECTURES = ("pascal", "volta", "turing", "ampere")
_SHEET_UNCHECKED = 0.3  # assumed: the same for any other architecture
_BATCH_WITHOUT_COSTS, _IMAGE_WITHOUT_COSTS = FITTED["error/batch-without-costs"], FITTED["error/image-without-costs"]


def sheet(target: Roofline) -> float:
    """Return the error of moving to a GPU by its data sheet."""
    if target.device.architecture not in _CHECKED_ARCHITECTURES and not target.device.is_fitted(
        target.precision, "conv"
    ):
        return _SHEET_UNCHECKED
    return _SHEET_TENSOR_CORES if target.tensor_flops else _SHEET


def resized(growth: Growth, uncosted_share: float) -> float:
    """Return the error of another batch or image size, when that share of the step's time has no known costs."""
    if growth.samples == growth.pixels == 1:
        return 0.0
    without_costs = _BATCH_WITHOUT_COSTS if growth.pixels == 1 else _IMAGE_WITHOUT_COSTS
    return RESIZED + uncosted_share * (without_costs - RESIZED)
