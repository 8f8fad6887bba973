"""The size of a recorded model that takes tokens, from which tokens a second and the length of a run follow."""

from collections.abc import Sequence
from math import prod

from traincast.devices.op import Op
from traincast.traces.facts import Facts
from traincast.workloads.workload import ModelSize


def model_size(facts: Facts | None, ops: Sequence[Op], batch: int | None) -> ModelSize | None:
    """Return the size of a whole model whose `ops` take `batch` samples, or None if it takes no tokens.

    Backward counts as two forward passes, or as one where most weights are frozen.
    """
    if not (facts and facts.sequence and batch):
        return None
    trained = sum(prod(parameter.shape) for parameter in facts.parameters)
    forward = sum(op.flops or 0.0 for op in ops if op.phase == "forward") / batch
    passes = 2 if facts.frozen_parameters > trained else 3
    return ModelSize(trained + facts.frozen_parameters, facts.sequence, forward * passes, recorded=True)
