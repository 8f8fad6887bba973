"""How long one matrix product or one flash-attention kernel takes, from its shape and the GPU's data sheet.

The output is cut into tiles, which run in waves over the SMs. The kernel takes the longest of three times, joined
smoothly: its tiles at full clock, its memory traffic, and its arithmetic at the clock that the power limit sustains.
A GPU that is sold with its tensor cores slowed is priced as the whole chip, and then held to its own peak, which it
nearly reaches. A short kernel ends before the clock has fallen far, so the power limit costs long kernels most.
`python -m benchmarks.kernels --write` fits the coefficients, for each chip family, to measured kernels.

The formulas use operators only, so that the fit can pass arrays through the same code.
"""

import json
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from math import gcd
from typing import Any

from traincast.config.choices import Precision
from traincast.devices.catalogue import DATA, tensor_share
from traincast.devices.device import LOW_POWER_EXPONENT, Device

COEFFICIENTS = DATA / "kernels.json"
ANY_FAMILY = "any"

_OPERAND_BYTES: dict[Precision, int] = {"fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "fp8": 1}
_TILES = ((128, 256), (256, 128), (128, 128), (64, 128), (64, 64))  # usual in cuBLAS and CUTLASS
_LONGEST_CHAIN = 16384  # the largest k measured; longer sums are taken to be split between SMs
_ATTENTION_TILE = 128  # queries and keys in a block of FlashAttention 2 and 3
_HEAD_MULTIPLE = 32  # it pads heads to this
_PEAK_SHARPNESS = 16
_USUAL_SMS = 108  # for a device file that gives none: an A100's
# Power goes as clock times voltage squared, and voltage falls a little slower than the clock.
_CLOCK_POWER_EXPONENT = 0.4
# Assumed, after NVIDIA's "Matrix Multiplication Background User's Guide": the share of the rate that is left when rows
# are aligned to only so many bytes. Every measured shape is aligned to 128.
_ALIGNED_RATE = {128: 1.0, 64: 0.97, 32: 0.95, 16: 0.92, 8: 0.7, 4: 0.6, 2: 0.4, 1: 0.4}
# Chips that were not measured, all assumed: the measured family most like them, their energy for a FLOP over that
# family's, and their attention's time over that family's (FlashAttention 2 needs Ampere; AMD's port is younger).
_UNMEASURED = {
    "volta": ("80", 2.0, 1.8),
    "turing": ("89", 2.0, 1.8),
    "ampere": ("89", 1.0, 1.0),
    "cdna2": ("80", 1.5, 1.3),
    "cdna3": ("90", 2.0, 1.3),
    "cdna4": ("90", 1.0, 1.3),
}


@dataclass(frozen=True)
class Chip:
    """A device's figures in one precision, with its tensor cores at the chip's whole rate."""

    flops: float
    fp32_flops: float
    bandwidth: float
    sms: int
    operand_bytes: int
    picojoules: float  # the power limit over the 16-bit tensor peak

    @classmethod
    def of(cls, device: Device, precision: Precision) -> "Chip":
        flops, half = device.peak_flops(precision), device.peak_flops("fp16")
        if flops > device.fp32_flops or (precision == "tf32" and device.tf32_flops):
            flops, half = flops / tensor_share(device), half / tensor_share(device)
        limited = device.power_w and flops > device.fp32_flops
        picojoules = (device.power_w or 0) / half * 1e12 if limited else 1e3
        sms = device.sms or _USUAL_SMS
        return cls(flops, device.fp32_flops, device.memory_bandwidth, sms, _OPERAND_BYTES[precision], picojoules)

    def throttled_s(self, full_clock_s: float, flops: float, picojoules: float, burst_s: float) -> float:
        """Return a kernel's time under the power limit, which sets in over about `burst_s`."""
        rate = self.flops * (self.picojoules / picojoules) ** _CLOCK_POWER_EXPONENT
        lost_s = _longest(full_clock_s, flops / rate, power=8) - full_clock_s
        return full_clock_s + lost_s * full_clock_s / (full_clock_s + burst_s)


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _shorter(first: float, second: float) -> float:
    return (first + second - abs(first - second)) / 2


def _longest(*times: float, power: float = 4.0) -> float:
    """Return a smooth maximum: limits that are close overlap imperfectly."""
    longest: float = sum(time**power for time in times) ** (1 / power)
    return longest


@dataclass(frozen=True)
class MatmulModel:
    """The defaults are where the fit starts."""

    floor_s: float = 2.5e-6  # to start and drain a kernel
    efficiency: float = 0.9  # of an SM's peak, in the main loop of a large tile
    picojoules: float = 2.0  # the whole board's energy for a FLOP at full clock
    burst_s: float = 1e-3  # a kernel this long suffers half the power limit's slowdown
    tile_overhead: float = 64.0  # filling the pipeline and writing a tile, as so much more of k
    small_tile: float = 40.0  # side of the square tile that loads its operands only as fast as it multiplies them
    last_wave: float = 0.7  # the share of a part-filled wave's idle time that is lost
    split_k_s: float = 4e-6  # to add up partial results, when k is split to fill the SMs
    chain_s: float = 0.5e-9  # for each byte along k, however few the tiles: one tile's loads follow one another
    memory_efficiency: float = 0.85
    write_cost: float = 1.0  # of a byte of output, over one of input
    fp8_energy: float = 1.5  # an fp8 kernel's power at full clock over a 16-bit one's
    fp8_small_tile: float = 1.5  # likewise for `small_tile`
    quantise_floor_s: float = 3.5e-6
    quantise_row_s: float = 1e-10  # for each element of a row, which one thread block goes through in turn
    quantise_bytes: float = 5.0  # traffic for each input element: read for the scale, read again, and written
    rescale_bytes: float = 0.5  # scaling an fp8 product's output element, as so much traffic
    odd_rows: float = 1.0  # on an fp8 product whose rows' fp32 scales do not fill whole 16-byte loads

    def seconds(self, chip: Chip, m: int, k: int, n: int, batch: int, aligned: float) -> float:
        fp8 = chip.operand_bytes == 1
        tile_flops = 2 * (k + self.tile_overhead * 2 / chip.operand_bytes)
        sm_flops = chip.flops / chip.sms * self.efficiency * aligned
        small_tile = self.small_tile * self.fp8_small_tile**fp8
        candidates = []
        for rows, columns in _TILES:
            loads = small_tile * (rows + columns) / (2 * rows * columns)
            tile_s = rows * columns * tile_flops / sm_flops * (1 + loads * loads) ** 0.5
            tiles = batch * _tiles(m, rows) * _tiles(n, columns)
            waves, whole_waves = tiles / chip.sms, _tiles(tiles, chip.sms)
            candidates.append(tile_s * (waves + self.last_wave * (whole_waves - waves)))
        candidates.append(tile_s * waves + self.split_k_s)  # the smallest tile, with k split evenly over the SMs
        traffic = batch * ((m + n) * k * chip.operand_bytes + self.write_cost * m * n * (chip.operand_bytes + fp8))
        full_clock_s = _longest(
            reduce(_shorter, candidates),
            traffic / (chip.bandwidth * self.memory_efficiency),
            self.chain_s * _shorter(k, _LONGEST_CHAIN) * chip.operand_bytes,
        )
        picojoules = self.picojoules * self.fp8_energy**fp8
        product_s = chip.throttled_s(full_clock_s, 2.0 * batch * m * k * n, picojoules, self.burst_s)
        product_s *= self.odd_rows ** (fp8 * (m % 4 > 0))
        scaling_bytes = batch * m * (k * self.quantise_bytes + n * self.rescale_bytes)
        scaling_s = self.quantise_floor_s + self.quantise_row_s * k + scaling_bytes / chip.bandwidth
        return self.floor_s + product_s + fp8 * scaling_s


@dataclass(frozen=True)
class AttentionModel:
    """The defaults are where the fit starts."""

    floor_s: float = 12e-6
    efficiency: float = 0.75  # of an SM's peak, in the two products
    softmax_flops: float = 7.0  # fp32 work on each score that the products do not hide
    tile_overhead: float = 200.0  # loading a block of queries and writing its output, as so many more keys
    tail: float = 0.5  # the share of the longest block's time for which the other SMs stand idle at the end
    memory_efficiency: float = 0.8

    def seconds(
        self, chip: Chip, power: MatmulModel, heads: tuple[int, int], tokens: tuple[int, int], width: int, causal: bool
    ) -> float:
        """`heads` (over the whole batch) and `tokens` are of queries, then keys. `width` adds a value's to a key's."""
        blocks, all_keys = _tiles(tokens[0], _ATTENTION_TILE), _tiles(tokens[1], _ATTENTION_TILE) * _ATTENTION_TILE
        mean_keys = all_keys - causal * (_shorter(blocks * _ATTENTION_TILE, all_keys) - _ATTENTION_TILE) / 2
        score_s = 2 * width / (chip.flops * self.efficiency) + self.softmax_flops / chip.fp32_flops
        all_blocks_s = heads[0] * blocks * _ATTENTION_TILE * (mean_keys + self.tile_overhead) * score_s
        longest_block_s = _ATTENTION_TILE * (all_keys + self.tile_overhead) * score_s * chip.sms
        tiles_s = _longest(all_blocks_s + self.tail * longest_block_s, longest_block_s, power=16)
        traffic = (heads[0] * tokens[0] + heads[1] * tokens[1]) * width * chip.operand_bytes
        full_clock_s = _longest(tiles_s, traffic / (chip.bandwidth * self.memory_efficiency))
        flops = 2.0 * heads[0] * tokens[0] * mean_keys * width
        return self.floor_s + chip.throttled_s(full_clock_s, flops, power.picojoules, power.burst_s)


@cache
def _families() -> dict[str, Any]:
    families: dict[str, Any] = json.loads(COEFFICIENTS.read_text(encoding="utf-8"))["families"]
    return families


def is_measured(device: Device) -> bool:
    """Whether kernels were measured on a GPU of this device's chip family."""
    return str(device.compute_capability) in _families()


@lru_cache(maxsize=256)
def _models(device: Device, precision: Precision) -> tuple[Chip, MatmulModel, AttentionModel]:
    name, energy, slower = str(device.compute_capability), 1.0, 1.0
    if not is_measured(device):
        major = str((device.compute_capability or 0) // 10 * 10)
        usual = major if major in _families() else ANY_FAMILY
        name, energy, slower = _UNMEASURED.get(device.architecture, (usual, energy, slower))
    family, chip = _families()[name], Chip.of(device, precision)
    clock = min(1.0, chip.picojoules / energy / family["least_picojoules"]) ** LOW_POWER_EXPONENT
    chip = replace(chip, flops=chip.flops * clock, picojoules=chip.picojoules / energy / clock)
    attention = AttentionModel(**family["attention"])
    return chip, MatmulModel(**family["matmul"]), replace(attention, efficiency=attention.efficiency / slower)


def _held_to_peak(device: Device, precision: Precision, whole_chip_s: float, flops: float) -> float:
    """Return a kernel's time on a GPU whose tensor cores may be slower than its chip's."""
    if tensor_share(device) == 1 or precision == "fp32":
        return whole_chip_s
    return _longest(whole_chip_s, flops / (device.peak_flops(precision) * device.clock_share), power=_PEAK_SHARPNESS)


@lru_cache(maxsize=8192)  # the layouts of a search have few distinct products
def matmul_s(
    device: Device, precision: Precision, m: int, k: int, n: int, batch: int = 1, slowdown: float = 1.0
) -> float:
    """Return the seconds of one kernel of `batch` independent products of an m x k by a k x n matrix.

    In fp8 this includes quantising the first matrix. A device without fp8 computes in 16 bits.
    `slowdown` is a factor on what the whole chip would take.
    """
    if precision == "fp8" and not device.fp8_flops:
        precision = device.half_precision
    chip, model, _ = _models(device, precision)
    alignment = gcd(k * chip.operand_bytes, n * chip.operand_bytes, 128)
    aligned = _ALIGNED_RATE[alignment] if device.peak_flops(precision) > device.fp32_flops else 1.0
    floor_factor = device.like_kernels(precision, "matmul").floor_factor
    seconds = model.seconds(chip, m, k, n, batch, aligned) + model.floor_s * (floor_factor - 1)
    return _held_to_peak(device, precision, seconds * slowdown, 2.0 * batch * m * k * n)


def attention_s(
    device: Device,
    precision: Precision,
    *,
    batch: int,
    queries: int,
    keys: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int,
    causal: bool,
    slowdown: float = 1.0,
) -> float:
    """Return the seconds of a flash-attention forward kernel. Under fp8 it stays in 16 bits.

    A causal mask ends at the last key: each query sees all but the keys of the queries after it.
    """
    if precision == "fp8":
        precision = device.half_precision
    chip, matmul, model = _models(device, precision)
    width = (_tiles(head_dim, _HEAD_MULTIPLE) + _tiles(value_dim, _HEAD_MULTIPLE)) * _HEAD_MULTIPLE
    seconds = model.seconds(chip, matmul, (batch * heads, batch * kv_heads), (queries, keys), width, causal)
    seconds += model.floor_s * (device.like_kernels(precision, "attention").floor_factor - 1)
    flops = 2.0 * batch * heads * queries * (keys - causal * min(queries, keys) / 2) * width
    return _held_to_peak(device, precision, seconds * slowdown, flops)
