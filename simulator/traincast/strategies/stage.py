"""One pipeline stage's step: its schedule's passes, joined to its neighbours', with the strategy's hooks on each.

Passes that the strategy treats alike are built once, as a segment, unless something else shares their links.
"""

from functools import cache, cached_property
from itertools import pairwise

from traincast.collectives.transfer import Transfer
from traincast.engine.program import After, Segment, Streams
from traincast.network.traffic import Ints
from traincast.strategies.handovers import Handover
from traincast.strategies.job import Job
from traincast.strategies.long_passes import Stretch, stretches
from traincast.strategies.long_pipelines import steady_passes
from traincast.strategies.memory import trainable_share
from traincast.strategies.schedules.schedule import Pass, Pipeline
from traincast.strategies.step import Segments, StepBuilder
from traincast.strategies.strategy import Strategy

_WAYS = {"forward": 1, "backward": -1, "weights": 0}  # to the chunk that takes a pass's result
_READY, _TIED = "tied gradients are ready", "swap tied gradients"


def stage_name(stage: int) -> str:
    return f"stage {stage}"


class StageBuilder:
    def __init__(
        self,
        job: Job,
        strategy: Strategy,
        pipeline: Pipeline,
        stage: int,
        segments: Segments | None,
        handovers: dict[tuple[int, int], Handover],
        shorten: bool,
    ) -> None:
        self.job, self.strategy, self.pipeline, self.stage = job, strategy, pipeline, stage
        self.step = StepBuilder(job, stage, segments)
        self._folds = segments is not None and self.step.timeline.self_contained
        # Only sharding does the same for each layer: buckets end wherever they are full.
        self._shortens = shorten and self._folds and job.config.strategy == "fsdp" and not job.workload.traced.units
        self._gradient_pass = "weights" if job.config.splits_backward else "backward"
        self._handovers = handovers
        self._contended = {sender for (sender, _), one in handovers.items() if one.delays_exchanges}
        self._segments: dict[tuple[str, int], Segment] = {}

    def build(self, nodes: Ints) -> Streams:
        job, step, passes = self.job, self.step, self.job.passes(self.pipeline, self.stage)
        self.strategy.begin(step, nodes)
        if job.pipeline.stages > 1:
            steady = () if self.pipeline == job.pipeline else steady_passes(job.schedule, passes, job.pipeline.stages)
            for at, one in enumerate(passes):
                step.weight = 1.0 + (job.pipeline.microbatches - self.pipeline.microbatches) / job.pipeline.stages * (
                    at in steady
                )
                self._add_between_neighbours(one)
            step.weight = 1.0
            self._add_tied_gradients()
            step.start_host(*step.here())
        elif self._folds and len(passes) > 2:
            first, *middle, last = passes
            self._add(step, first)
            segment = step.segment("passes", lambda inner: self._add(inner, *middle[:2]))
            step.repeat(f"{len(middle)} passes", "backward", segment, len(middle) // 2)
            self._add(step, last)
        else:
            self._add(step, *passes)
        step.start_pass([(step.timeline.backward_end, len(job.workload.ops))])
        traced = job.workload.traced
        shards = (traced.shards or traced.ranks) if traced.strategy == "fsdp" else 1  # it holds one shard's update
        self.strategy.update(step, shards * trainable_share(job, self.stage))
        return step.finish()

    def _is_special(self, one: Pass) -> bool:
        """Tell whether a pass is its chunk's first forward or its last for gradients, where strategies do more."""
        if one.kind == "forward":
            return one.microbatch == 0
        return one.kind == self._gradient_pass and one.microbatch == self.pipeline.microbatches - 1

    def _add(self, step: StepBuilder, *passes: Pass) -> None:
        for one in passes:
            chunk = self.job.chunks[one.chunk]
            step.start_pass(self._operations(one), self._stretches(one))
            if one.kind == "forward":
                self.strategy.forward(step, chunk, self._is_special(one))
            elif one.kind == self._gradient_pass:
                self.strategy.backward(step, chunk, self._is_special(one))
            step.run()
            if self.job.pipeline.stages > 1 or (one.kind != "forward" and not self._is_special(one)):
                step.await_exchanges()

    def _operations(self, one: Pass) -> list[tuple[int, int]]:
        chunk = self.job.chunks[one.chunk]
        if one.kind == "forward":
            return [chunk.forward]
        if not self.job.config.splits_backward:
            return [chunk.backward]
        spans = [(*block.backward, block.backward[1] - block.weight_ops) for block in reversed(chunk.blocks)]
        return [(cut, end) if one.kind == "weights" else (start, cut) for start, end, cut in spans]

    def _stretches(self, one: Pass) -> list[Stretch]:
        timeline, blocks = self.step.timeline, self.job.chunks[one.chunk].blocks
        if not self._shortens or (one.kind != "forward" and self.job.config.splits_backward):
            return []
        spans = [(*(block.forward if one.kind == "forward" else block.backward), block) for block in blocks]
        spans.sort(key=lambda span: span[0])
        kinds = [
            (timeline.block_kinds.get(start), block.parameter_bytes, block.frozen_bytes) for start, _, block in spans
        ]
        found = stretches([span[0] for span in spans], kinds)
        return [each for each in found if not timeline.exchanges or each.start in timeline.block_ends]

    def _add_between_neighbours(self, one: Pass) -> None:
        """The host waits for each pass's input, so it never runs ahead into the next pass."""
        step, (kind, chunk, microbatch) = self.step, one
        way = _WAYS[kind]
        if arriving := self._handovers.get((chunk - way, chunk)):
            sender = stage_name(self.job.chunks[chunk - way].stage)
            step.wait(self._arrival(Pass(kind, chunk - way, microbatch), arriving, sender))
        leaving = self._handovers.get((chunk, chunk + way))
        if self._is_folded(one):
            sends = leaving.transfer if leaving and leaving.is_short else None
            step.run_from_idle(_name(one), "forward" if way == 1 else "backward", self._segment(one), sends)
        else:
            step.start_host(*step.here())
            self._add(step, one)
        if leaving:
            sent = self._arrival(one, leaving, None)
            if not sent.via:
                transfer = leaving.swap if leaving.swap and one in self._swapping else leaving.transfer
                step.send(sent.key, transfer, stream=f"send {kind}", to_stage=leaving.to_stage)
            if not self.job.config.pp_overlap:
                step.wait(sent)

    @cached_property
    def _swapping(self) -> set[Pass]:
        """The passes after which this stage and a neighbour each wait for the other's last result."""
        found, chunks = set(), self.job.chunks
        followers = cache(lambda stage: dict(pairwise(self.job.passes(self.pipeline, stage))))
        for one, after in followers(self.stage).items():
            if (one.chunk, chunk := one.chunk + _WAYS[one.kind]) in self._handovers:
                theirs = followers(chunks[chunk].stage).get(after._replace(chunk=after.chunk - _WAYS[after.kind]))
                if theirs == one._replace(chunk=chunk):
                    found.add(one)
        return found

    def _arrival(self, one: Pass, handover: Handover, sender: str | None) -> After:
        """Return the moment when the result of a pass has reached the next stage."""
        if handover.is_short and self._is_folded(one):
            return After(_name(one), owner=sender, via=handover.transfer)
        return After(f"send after {_name(one)}", owner=sender)

    def _is_folded(self, one: Pass) -> bool:
        return self._folds and one.chunk not in self._contended and not self._is_special(one)

    def _segment(self, one: Pass) -> Segment:
        """Passes through like blocks share a segment, on whichever stage they are."""
        if (key := (one.kind, one.chunk)) not in self._segments:
            kinds = self.step.timeline.block_kinds
            content = [
                (kinds.get(block.forward[0]), kinds.get(block.backward[0]), block.parameter_bytes, block.frozen_bytes)
                for block in self.job.chunks[one.chunk].blocks
            ]
            self._segments[key] = self.step.segment((one.kind, *content), lambda inner: self._add(inner, one))
        return self._segments[key]

    def _add_tied_gradients(self) -> None:
        """The stages that hold the embedding and the head swap the gradients of the weights that those share."""
        chunks = self.job.chunks
        size, ends = chunks[-1].blocks[-1].tied_bytes, {chunks[0].stage, chunks[-1].stage}
        if size and self.stage in ends and len(ends) == 2:
            (other,) = ends - {self.stage}
            transfer = self.job.between_stages(self.stage, other).collective("send-receive", size)
            self.step.send(_READY, Transfer("ready", 0, "none", ()), stream="tied weights", to_stage=other)
            sent = self.step.send(
                _TIED, transfer, (After(_READY, owner=stage_name(other)),), "tied weights", to_stage=other
            )
            self.step.wait(sent, After(_TIED, owner=stage_name(other)))


def _name(one: Pass) -> str:
    return f"{one.kind} of micro-batch {one.microbatch}, chunk {one.chunk}"
