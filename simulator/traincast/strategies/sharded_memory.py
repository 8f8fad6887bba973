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

DEEPSPEED_BUCKET_ELEMENTS = 5e8  # its reduce_bucket_size
ZERO_LIVE_BYTES, ZERO_SUB_GROUP_BYTES = 2 * 1e9, 4 * 1e9  # its stage3_max_live_parameters, and sub_group_size in fp32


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
        if self._adds_up_unsharded and moment.at != "update":
            gradients = sum(map(self._reduced, self.units))
        if moment.at == "end":  # the unit's new gradients are among the buffers
            whole = replace(whole, temporaries=0.0)
        buffers = 0.0 if moment.at == "update" else self._in_flight(moment)
        return replace(whole, parameters=whole.parameters * self.share, gradients=gradients, buffers=buffers)

    @property
    def _adds_up_unsharded(self) -> bool:
        return self.job.config.accumulation > 1 and not self.job.config.reduce_each_pass

    def _under_zero(self, whole: Memory, moment: Moment) -> Memory:
        """The update flattens a rank's gradients into one tensor, and then copies that to the type of the state."""
        config = self.job.config
        bucket, shard = 2 * DEEPSPEED_BUCKET_ELEMENTS, whole.gradients * self.share
        widened = shard * (2 if config.state_precision == "fp32" and config.precision not in ("fp32", "tf32") else 1)
        if config.zero_stage < 3 and moment.at == "update":
            # The next step's tensors split so large a block, so the allocator cannot count on using it again.
            temporaries = max(whole.temporaries, widened + 2 * shard)
            return replace(whole, gradients=0.0, temporaries=temporaries, slack=widened)
        if config.zero_stage < 3:
            return replace(whole, gradients=shard if config.zero_stage == 2 else whole.gradients, buffers=bucket)
        whole = replace(whole, parameters=whole.parameters * self.share, gradients=shard, buffers=bucket)
        if moment.at == "update":  # it takes one sub-group at a time
            groups = max(1.0, widened / ZERO_SUB_GROUP_BYTES)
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

    @cached_property
    def _layers(self) -> list[Unit]:
        return [unit for unit in self.units if unit.forward_at in self._layer_places]

    @cached_property
    def _ends(self) -> list[Unit]:
        return [unit for unit in self.units if unit.forward_at not in self._layer_places]

    @cached_property
    def _root(self) -> list[Unit]:
        """The units that stay gathered through a pass, and are reduced at its end. A tied table is always one."""
        return self._ends if self.job.config.trainer.root_unit or self.job.workload.blocks[-1].tied_bytes else []

    def _in_flight(self, moment: Moment) -> float:
        """Return the gathered weights, and the gradients that are not yet shards."""
        block, root = moment.block, self._root if self._layers else []
        if not (block and self._layers):
            return self._most_in_flight()
        own = [unit for unit in (self._layers if block.is_layer else self._ends) if unit.forward_at == block.forward[0]]
        if moment.at == "end" and block is self.job.workload.blocks[0]:
            reducing = self._gathered(moment, []) * (self.job.config.pp > 1) + self._reducing(root or own, made=True)
            return max(reducing, self._adding_tied_gradients())
        if root and not block.is_layer:
            own = []
        gathered = self._gathered(moment, [*root, *own])
        if not block.is_layer and moment.at == "start":
            return gathered
        # The head's gradient waits for the root's reduction. Where a layer starts, the one before is being reduced.
        waiting = 0.0 if self._adds_up_unsharded else max(map(_computed, root), default=0.0)
        return gathered + waiting + self._reducing(own, made=moment.at == "end")

    def _adding_tied_gradients(self) -> float:
        """Return a gathered tied table, the two parts of its gradient and their sum, and the layer being reduced."""
        job = self.job
        if not job.workload.blocks[-1].tied_bytes or job.config.pp > 1 or self._adds_up_unsharded:
            return 0.0
        parts = 3 * max(map(_computed, self._root), default=0.0)
        gathered = sum(unit.bytes for unit in self._root)
        return gathered + parts + self._reduced(self._layers[0]) - self._new_shards(self._root)

    def _gathered(self, moment: Moment, at_work: list[Unit]) -> float:
        config = self.job.config
        if config.pp > 1:
            return sum(unit.bytes for unit in self.units)
        layers = [unit.bytes for unit in self._layers]
        if config.zero_stage == 2:
            ahead = (1 - moment.made) * sum(layers)
        elif moment.logits and moment.at == "start" and not config.trainer.root_unit:  # the loss is outside any unit
            ahead = 0.0
        else:
            ahead = config.prefetch * max(layers)
        return ahead + sum(unit.bytes for unit in at_work)

    def _reducing(self, units: list[Unit], *, made: bool) -> float:
        """Return the units' packed gradients; if they were just `made`, also those, and not yet their shards."""
        new = sum(map(_computed, units)) if made else 0.0
        if self._adds_up_unsharded:
            return new
        return new + sum(map(self._reduced, units)) - (self._new_shards(units) if made else 0.0)

    def _new_shards(self, units: list[Unit]) -> float:
        """Return the shards that reducing these units will allocate. With accumulation they are there already."""
        return self.share * sum(unit.gradient_bytes for unit in units) if self.job.config.accumulation == 1 else 0.0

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
