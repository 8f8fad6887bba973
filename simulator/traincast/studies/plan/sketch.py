"""One way to split a model, with each kind of layer priced once: what a search knows of it before building a job."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from traincast.collectives.transfer import Transfer
from traincast.config.resolve import JobConfig
from traincast.devices.device import Device
from traincast.devices.op import Axis, Operation
from traincast.engine.scale_factors import ScaleFactors
from traincast.engine.simulate import transfer_s
from traincast.models.architecture import Architecture
from traincast.network.traffic import Floats
from traincast.predict.case import Case
from traincast.strategies.build import place
from traincast.strategies.chunks import Chunk
from traincast.strategies.fsdp_units import Unit, units_of
from traincast.strategies.timeline import ByIdentity
from traincast.workloads.transformer import transformer_workload
from traincast.workloads.workload import Exchange, Workload

_Collective = tuple[Axis, Operation, int]


@lru_cache(maxsize=4096)
def _alone_s(transfer: ByIdentity[Transfer], scales: ScaleFactors) -> float:
    return transfer_s(transfer.value, scales=scales)[0]


def alone_s(transfer: Transfer, scales: ScaleFactors) -> float:
    """Return how long a transfer takes with the links to itself."""
    return _alone_s(ByIdentity(transfer), scales)


@lru_cache(maxsize=16)
def _one_of_each(model: ByIdentity[Architecture]) -> tuple[Architecture, list[int]]:
    """Return the model with one layer of each kind, and which of them stands for each of its layers."""
    kinds = {layer: at for at, layer in enumerate(model.value.kinds)}
    return replace(model.value, layers=tuple(kinds)), [kinds[layer] for layer in model.value.layers]


@lru_cache(maxsize=1024)
def _short_workload(name: str, model: ByIdentity[Architecture], gpu: Device, config: JobConfig, gpus: int) -> Workload:
    return transformer_workload(name, _one_of_each(model)[0], gpu, config, gpus)


class Sketch:
    """One micro-batch of a case that has no pipeline. Arrays have a row for each block of the whole model."""

    def __init__(self, case: Case, scales: ScaleFactors) -> None:
        """Raises InputError if the model cannot be split so."""
        self.scales, size, node = scales, case.settings, case.topology.node
        if case.architecture:
            model, domain = ByIdentity(case.architecture), node.nvlink_domain or node.devices
            workload = _short_workload(
                case.workload_name[0], model, case.source.gpu, case.config.for_operations, domain
            )
            first = next(at for at, block in enumerate(workload.blocks) if block.is_layer)
            short, layers = _one_of_each(model)
            rows = [
                *range(first),
                *(first + at for at in layers),
                *range(first + len(short.layers), len(workload.blocks)),
            ]
            self.job = place(workload, case.config, case.topology, size.nodes, size.devices_per_node)
        else:
            self.job = case.job()
            rows = list(range(len(self.job.workload.blocks) or 1))
        self.workload, self._rows = self.job.workload, np.array(rows)
        self.batch, blocks = self.workload.batch or 1, self.workload.blocks
        self.is_layer = [blocks[row].is_layer for row in rows] if blocks else [True]
        spans = [(one.forward, one.backward) for one in blocks or self.job.chunks]
        exchange_s, issued = self._exchange_s(), defaultdict(list)
        for exchange in self.workload.exchanges:
            issued[exchange.issued_after].append(exchange)
        times = np.array([[self._pass_s(*span, issued, exchange_s) for span in both] for both in spans])[self._rows]
        # Columns are forward and backward. The device's time has its waits for exchanges, and its kernels' has none.
        self.device_s, self.host_s, self.kernel_s = times.transpose(2, 0, 1)
        self.both_s: list[float] = self.device_s.sum(axis=0).tolist()
        self.pass_s = max(sum(self.both_s), float(self.host_s.sum()))
        self.busy_share = float(self.kernel_s.sum()) * scales.compute / (self.pass_s or 1.0)
        trained = (self.workload.weight_bytes - self.workload.frozen_bytes) or 1
        self.gradient_ratio = self.workload.gradient_bytes / trained  # to the trained weights' bytes
        self.optimizer_ratio = (self.workload.optimizer_bytes or 0.0) / trained

    @cached_property
    def bytes(self) -> Floats:
        """Columns are trained weights, frozen weights, saved activations, and what a block holds while it works."""
        rows = [
            (one.parameter_bytes, one.frozen_bytes, one.activation_bytes, one.working_bytes)
            for one in self.workload.blocks
        ]
        return np.array(rows, dtype=np.float64).take(self._rows, axis=0)

    @cached_property
    def units(self) -> list[tuple[Unit, int]]:
        """What FSDP gathers together, and how many of each the whole model has."""
        workload, blocks = self.workload, self.workload.blocks
        if not workload.model:
            return [(unit, 1) for unit in units_of(workload, self.job.chunks[0], self.job.config)]
        whole = Chunk(0, (0, 0), (0, len(workload.ops)), blocks, 0.0, 0.0, None)
        counts = dict(zip((block.forward[0] for block in blocks), np.bincount(self._rows).tolist(), strict=True))
        return [(unit, counts[unit.forward_at]) for unit in units_of(workload, whole, self.job.config)]

    def _exchange_s(self) -> dict[_Collective, float]:
        """Those that cross uneven links are left out: some pipeline stages' nodes may be better connected."""
        job, seconds = self.job, {}
        topology = job.allocation.cluster.topology
        uneven = topology.degraded_links or topology.placement != "packed" or topology.network.routing == "ecmp"
        for axis, operation, size in {(one.axis, one.operation, one.bytes) for one in self.workload.exchanges}:
            transfer = job.communicator(job.mesh.stride(axis), 0).collective(operation, size)
            left_out = uneven and not transfer.link_seconds().keys().isdisjoint({"nic", "fabric"})
            seconds[axis, operation, size] = 0.0 if left_out else alone_s(transfer, self.scales)
        return seconds

    def _pass_s(
        self, start: int, end: int, issued: Mapping[int, list[Exchange]], exchange_s: Mapping[_Collective, float]
    ) -> tuple[float, float, float]:
        ops, scale, arrivals = self.workload.ops, self.scales.compute, dict[int, float]()
        now_s = host_s = kernel_s = 0.0
        for at in range(start, end):
            now_s = max(now_s, arrivals.get(at, 0.0)) + ops[at].seconds * scale
            host_s, kernel_s = host_s + ops[at].launch_s * scale, kernel_s + ops[at].seconds
            for one in issued.get(at, ()):
                arrived_s = now_s + exchange_s[one.axis, one.operation, one.bytes]
                arrivals[one.awaited_before] = max(arrivals.get(one.awaited_before, 0.0), arrived_s)
        return max(now_s, arrivals.get(end, 0.0)), host_s, kernel_s
