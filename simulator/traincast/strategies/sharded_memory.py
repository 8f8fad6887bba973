"""What a device holds under sharded data parallelism: its shards, and the units that are gathered or being reduced.

PyTorch's FSDP keeps only shards, and gathers a unit at a time. ZeRO's first two stages keep whole 16-bit weights, and
all its stages reduce through one bucket.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from traincast.strategies.fsdp_units import Unit
from traincast.strategies.job import Job
from traincast.strategies.memory import Memory, Moment

# DeepSpeed's defaults, in bytes: reduce_bucket_size, stage3_max_live_parameters, and sub_group_size in fp32.
ZERO_BUCKET_BYTES, ZERO_LIVE_BYTES, ZERO_SUB_GROUP_BYTES = 2 * 5e8, 2 * 1e9, 4 * 1e9


@dataclass(frozen=True)
class ShardedMemory:
    job: Job
    units: Sequence[Unit]  # of one pipeline stage
    share: float  # of their trainable state, that one rank keeps

    def held(self, whole: Memory, moment: Moment) -> Memory:
        """Return what a device holds at a moment, given what it would hold by itself."""
        config, share = self.job.config, self.share
        if moment.at == "update":
            whole = replace(whole, temporaries=whole.temporaries * share)
        whole = replace(whole, optimizer=whole.optimizer and whole.optimizer * share)
        if config.trainer.deepspeed:
            return self._under_zero(whole, moment)
        if config.zero_stage == 1:
            return whole
        gradients = whole.gradients * share
        if config.accumulation > 1 and not config.reduce_each_pass and moment.at != "update":
            gradients = sum(map(self._reduced, self.units))  # they add up unsharded
        if moment.at == "end":  # the unit's new gradients are among the buffers
            whole = replace(whole, temporaries=0.0)
        buffers = 0.0 if moment.at == "update" else self._in_flight(moment)
        return replace(whole, parameters=whole.parameters * self.share, gradients=gradients, buffers=buffers)

    def _under_zero(self, whole: Memory, moment: Moment) -> Memory:
        config, gradients = self.job.config, sum(unit.gradient_bytes for unit in self.units)
        bucket = config.bucket_size or ZERO_BUCKET_BYTES
        if config.zero_stage < 3:
            if moment.at == "update":  # the gradients' fp32 copy, among the temporaries, has replaced them
                return replace(whole, gradients=0.0)
            return replace(
                whole, gradients=whole.gradients * (self.share if config.zero_stage == 2 else 1), buffers=bucket
            )
        whole = replace(
            whole, parameters=whole.parameters * self.share, gradients=gradients * self.share, buffers=bucket
        )
        if moment.at == "update":  # it takes one sub-group at a time
            groups = max(1.0, 2 * gradients * self.share / ZERO_SUB_GROUP_BYTES)
            return replace(whole, temporaries=whole.temporaries / groups)
        sizes = [unit.bytes for unit in self.units]
        return replace(whole, buffers=bucket + min(sum(sizes), max(ZERO_LIVE_BYTES, *sizes)))

    def _reduced(self, unit: Unit) -> float:
        """Return the bytes of a unit's gradients as they are reduced."""
        return sum(unit.reduced_bytes(self.job.config).values())

    @cached_property
    def _layer_places(self) -> set[int]:
        workload = self.job.workload
        return set() if workload.traced.units else {block.forward[0] for block in workload.blocks if block.is_layer}

    def _in_flight(self, moment: Moment) -> float:
        """Return the gathered weights, and the gradients that are not yet shards."""
        config, block = self.job.config, moment.block
        layers = [unit for unit in self.units if unit.forward_at in self._layer_places]
        if not (block and layers):
            return self._most_in_flight()
        ends = [unit for unit in self.units if unit.forward_at not in self._layer_places]
        layer = max(layers, key=lambda unit: unit.bytes)
        own = [layer] if block.is_layer else [unit for unit in ends if unit.forward_at == block.forward[0]]
        # Around transformers' models, the embedding and the head are one root unit, which stays for the whole pass.
        root = ends if config.trainer.general else []
        is_last = moment.at == "end" and block is self.job.workload.blocks[0]
        if is_last:
            return sum(_computed(unit) + self._reduced(unit) for unit in root or own)
        if config.pp > 1:
            gathered = sum(unit.bytes for unit in self.units)
        else:
            ahead = config.prefetch * layer.bytes
            if config.zero_stage == 2:
                ahead = (1 - moment.made) * sum(unit.bytes for unit in layers)
            gathered = ahead + sum(unit.bytes for unit in (*root, *(own if block.is_layer or not root else [])))
        if not block.is_layer and moment.at == "start":
            return gathered
        # The head's gradient waits for the root's reduction. The unit before is still being reduced.
        waiting = max(map(_computed, root), default=0.0)
        reducing = own if block.is_layer or not root else []
        return (
            gathered + waiting + sum(self._reduced(unit) + (moment.at == "end") * _computed(unit) for unit in reducing)
        )

    def _most_in_flight(self) -> float:
        """Return a bound, where it is not known which units meet."""
        config = self.job.config
        sizes = sorted((unit.bytes for unit in self.units), reverse=True)
        kept = [unit.bytes for unit in self.units if not unit.regathered_share]
        keeps_all = config.zero_stage == 2 or config.pp > 1
        gathered = sizes if keeps_all else [*sizes[: 1 + config.prefetch], *kept][: len(sizes)]
        # The unit at work is held twice: flat and unpacked, then weights and gradients, then gradients and their packed
        # copy. Beside it are the packed gradients of the unit before, and the flat buffer of the next.
        return sum(gathered) + sum(sizes[:3])


def _computed(unit: Unit) -> float:
    """Return the bytes of a unit's gradients as backward makes them."""
    return sum(unit.weights.values())
