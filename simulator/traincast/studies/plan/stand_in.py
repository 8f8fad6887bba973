"""The one kind of node by which a search bounds a job's time and memory, also where the job has several."""

import math
from dataclasses import replace

from traincast.devices.device import Device
from traincast.engine.scale_factors import ScaleFactors
from traincast.predict.case import Case
from traincast.strategies.allocation import allocate
from traincast.strategies.timeline import timeline_of

# The ratio of two GPUs' speeds is taken at one layout, and differs a little at the others.
MARGIN = 0.95


def stand_in(case: Case, scales: ScaleFactors) -> tuple[Case, ScaleFactors, float]:
    """Return the case to bound by, the factors for it, and the most memory that a GPU may be asked for.

    With equal work the slowest GPU and the smallest memory count. Balanced work is no faster than the GPUs' mean.
    """
    if not case.topology.node_groups:
        return case, scales, _capacity(case, case.source.gpu)
    balanced, kinds = case.settings.balance_work, []
    config = case.changed(global_batch=None).config
    for span in allocate(case.topology, case.settings.nodes, case.settings.devices_per_node).spans:
        kind = span.group.kind
        workload, gpu = case.priced_on(kind.node, config)
        seconds = float(timeline_of(workload).device_s[-1]) * kind.slowdown
        kinds.append((seconds, len(span.ranks), _capacity(case, gpu), kind))
    own_s, _, _, kind = (min if balanced else max)(kinds, key=lambda one: one[0])
    mean_s = sum(ranks for _, ranks, _, _ in kinds) / sum(ranks / seconds for seconds, ranks, _, _ in kinds)
    factor = MARGIN * kind.slowdown * (mean_s / own_s if balanced else 1.0)
    plain = case.changed(device=case.settings.device or kind.node.device, balance_work=None)
    capacity = (max if balanced else min)(memory for _, _, memory, _ in kinds)
    return plain, replace(scales, compute=scales.compute * factor), capacity


def _capacity(case: Case, gpu: Device | None) -> float:
    return gpu.memory_bytes if case.architecture and gpu and gpu.memory_bytes else math.inf
