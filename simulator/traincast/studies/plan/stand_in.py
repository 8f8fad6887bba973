"""The one kind of node by which a search bounds a job's time and memory, also where the job has several."""

import math
from dataclasses import dataclass, replace

import numpy as np

from traincast.devices.device import Device
from traincast.engine.scale_factors import ScaleFactors
from traincast.network.traffic import Floats
from traincast.predict.case import Case
from traincast.strategies.allocation import allocate
from traincast.strategies.timeline import timeline_of

# The ratio of two GPUs' speeds is taken for one whole pass, and differs a little for other layouts and single blocks.
MARGIN = 0.95


@dataclass(frozen=True)
class StandIn:
    case: Case  # with the slowest GPU in every node
    scales: ScaleFactors
    capacity: float  # the most memory that a GPU may be asked for
    paces: Floats | None = None  # on mixed nodes, each rank's time over the slowest's
    balanced: bool = False

    @property
    def shared_out(self) -> float:
        """The factor on the slowest GPU's time, were the work shared perfectly by speed."""
        return 1.0 if self.paces is None else float(1 / (1 / self.paces).mean())

    def of_stages(self, stages: int) -> Floats:
        """Return the factor on each pipeline stage's time."""
        return np.ones(stages) if self.paces is None else self.paces.reshape(stages, -1).max(axis=1)


def stand_in(case: Case, scales: ScaleFactors) -> StandIn:
    if not case.topology.node_groups:
        return StandIn(case, scales, _capacity(case, case.source.gpu))
    spans = allocate(case.topology, case.settings.nodes, case.settings.devices_per_node).spans
    config, kinds = case.changed(global_batch=None).config, [span.group.kind for span in spans]
    workloads, gpus = zip(*(case.priced_on(kind.node, config) for kind in kinds), strict=True)
    seconds = np.array(
        [timeline_of(one).device_s[-1] * kind.slowdown for one, kind in zip(workloads, kinds, strict=True)]
    )
    slowest, paces = kinds[seconds.argmax()], seconds / seconds.max()
    paces = np.repeat(np.where(paces < 1, MARGIN * paces, 1.0), [len(span.ranks) for span in spans])
    balanced = case.settings.balance_work and bool(paces.min() < 1)
    return StandIn(
        case.changed(device=case.settings.device or slowest.node.device, balance_work=None),
        replace(scales, compute=scales.compute * slowest.slowdown),
        (max if balanced else min)(_capacity(case, gpu) for gpu in gpus),
        paces,
        balanced,
    )


def _capacity(case: Case, gpu: Device | None) -> float:
    return gpu.memory_bytes if case.architecture and gpu and gpu.memory_bytes else math.inf
