"""A GPU, as its data sheet and any fit to measurements describe it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from traincast.config.choices import Precision
from traincast.devices.op import ELEMENT_BYTES, Kind

# The two generations in training. From Hopper on, a data-centre GPU meets its power limit at a lower share of its peak,
# and only kernels written for its own instructions come near that peak.
TrainsLike = Literal["ampere", "hopper"]
# Assumed: a board with less power for each FLOP runs every kernel at a lower clock.
LOW_POWER_EXPONENT = 0.3


class Correction(NamedTuple):
    """Measured time over the modelled one."""

    factor: float = 1.0
    floor_factor: float = 1.0
    parameter_factor: float = 1.0


@dataclass(frozen=True)
class Device:
    name: str
    architecture: str
    memory_bytes: int  # as the driver shows it
    memory_bandwidth: float  # bytes per second
    fp32_flops: float  # FLOP/s
    tf32_flops: float | None = None  # None where the device has no such arithmetic
    fp16_flops: float | None = None
    bf16_flops: float | None = None
    fp8_flops: float | None = None
    power_w: float | None = None
    power_share: float = 1.0  # of its rated power, where it is held to less
    host_bandwidth: float | None = None  # bytes per second each way, where a link of its own replaces PCIe to the CPU
    sms: int | None = None  # streaming multiprocessors, or AMD's compute units
    compute_capability: int | None = None  # NVIDIA's, times ten
    sxm: bool = False  # sits on a board that links its GPUs (SXM, OAM), and not in a PCIe slot
    link: str | None = None  # to other GPUs, such as `nvlink4` or `xgmi`; empty for none, None if unknown
    lanes: int | None = None
    link_bandwidth: float | None = None  # bytes per second in each direction, over all lanes
    pcie: str | None = None
    peer_to_peer: bool = True  # over PCIe
    trains_like: TrainsLike = "ampere"
    source: str = ""
    factors: tuple[tuple[Precision, Kind, float], ...] = ()  # measured time over the priced one, where fitted
    floor_factor: float = 1.0  # likewise for the time that a kernel takes however small it is
    parameter_factor: float = 1.0  # and for the traffic of parameters, gradients and optimiser state
    fitted_on: str | None = None  # the GPU that the measurements behind those factors name

    @property
    def speed(self) -> tuple[object, ...]:
        """All that a step's time depends on; variants that differ only in memory share it."""
        peaks = (self.fp32_flops, self.tf32_flops, self.fp16_flops, self.bf16_flops, self.fp8_flops)
        factors = tuple(one for one in self.factors if one[-1] != 1)
        return (self.memory_bandwidth, *peaks, factors, self.floor_factor, self.parameter_factor, self.power_share)

    @property
    def clock_share(self) -> float:
        """The share of its usual clock that it keeps under a lowered power limit."""
        return float(self.power_share**LOW_POWER_EXPONENT)

    @property
    def half_precision(self) -> Precision:
        """The 16-bit format in which it computes what fp8 does not cover."""
        return "bf16" if self.bf16_flops else "fp16"

    def peak_flops(self, precision: Precision) -> float:
        """Return FLOP/s. A device without arithmetic of that precision computes in fp32, or in 16 bits for fp8."""
        if precision == "fp8":
            return self.fp8_flops or self.bf16_flops or self.fp16_flops or self.fp32_flops
        peaks = {"tf32": self.tf32_flops, "fp16": self.fp16_flops, "bf16": self.bf16_flops}
        return peaks.get(precision) or self.fp32_flops

    def is_fitted(self, precision: Precision, kind: Kind) -> bool:
        return bool(self._like_factors(precision, kind))

    def factor(self, precision: Precision, kind: Kind) -> float:
        return self.like_kernels(precision, kind).factor

    def like_kernels(self, precision: Precision, kind: Kind) -> Correction:
        """Return what was measured on kernels of this kind and width. Other kernels are not corrected."""
        if not self.factors:
            return Correction(1.0, self.floor_factor, self.parameter_factor)
        fitted = self._like_factors(precision, kind)
        return Correction(max(fitted)[-1], self.floor_factor, self.parameter_factor) if fitted else Correction()

    def _like_factors(self, precision: Precision, kind: Kind) -> list[tuple[bool, float]]:
        return [
            (other == precision, factor)
            for other, of_kind, factor in self.factors
            if of_kind == kind and ELEMENT_BYTES[other] == ELEMENT_BYTES[precision]
        ]
