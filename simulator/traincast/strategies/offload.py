"""Offloading: the host's memory holds the optimiser's state, the weights too, or the saved activations.

Copies cross the PCIe links, which collectives may also use. A pass's copies run beside it, a layer ahead or behind, so
each is one transfer that the pass must wait out. The CPU's update is bound by the host's memory, which a node's ranks
share, and nothing runs beside it.
"""

from dataclasses import replace
from functools import cached_property
from math import sqrt

from traincast.collectives.transfer import Bundle, Phase, Transfer
from traincast.devices.catalogue import match_device
from traincast.engine.program import After
from traincast.errors import InputError
from traincast.fitted import FITTED
from traincast.network.cluster import Load
from traincast.network.traffic import HOST, Flow, IntraNode, Ints
from traincast.strategies.allocation import Allocation
from traincast.strategies.chunks import Chunk
from traincast.strategies.job import Job
from traincast.strategies.memory import Memory, Moment, trainable_share
from traincast.strategies.step import StepBuilder
from traincast.strategies.strategy import Strategy

BLOCKS_IN_FLIGHT = 2  # on the GPU: the one at work, and the one that is being copied
UNKNOWN_BLOCKS = 16  # that a model is taken to have, where its own are not known
USUAL_DEVICES = 8  # of the server whose host the fitted rate is of


def update_rate(allocation: Allocation) -> float:
    """Return the bytes a second that the CPU's update reads and writes for each rank."""
    return FITTED["host/update"] * sqrt(allocation.cluster.topology.node.devices / USUAL_DEVICES) / allocation.per_node


class Offloading(Strategy):
    """Adds the copies and the CPU's update to what another strategy does."""

    def __init__(self, job: Job, inner: Strategy) -> None:
        super().__init__(job)
        if not inner.uses_collectives or job.workload.on_cpu:
            raise InputError("offload: needs GPUs, and a strategy other than parameter servers")
        self.inner, self.notes, self.what = inner, inner.notes, job.config.offload
        self._moves_state = self.what != "activations"
        # ZeRO-1 and DDP add gradients up on the GPU. Later stages hand each one to the host as it is reduced.
        config = job.config
        self._moves_gradients = self._moves_state and config.strategy == "fsdp" and config.zero_stage > 1
        self._each_pass = self._moves_gradients and config.reduce_each_pass

    def shard_share(self, chunks: list[Chunk]) -> float:
        return self.inner.shard_share(chunks)

    def begin(self, step: StepBuilder, nodes: Ints) -> None:
        self.inner.begin(step, nodes)

    def forward(self, step: StepBuilder, chunk: Chunk, first: bool) -> None:
        copies = self._copy(step, self._activations(chunk), to_host=True) + self._copy(step, self._weights(chunk))
        self.inner.forward(step, chunk, first)
        step.run()
        step.wait(*copies)

    def backward(self, step: StepBuilder, chunk: Chunk, last: bool) -> None:
        gradients = self._gradients(chunk) * (self._moves_state and (last or self._each_pass))
        copies = self._copy(step, self._activations(chunk) + self._weights(chunk))
        if self.job.config.overlap:
            copies += self._copy(step, gradients, to_host=True)
        self.inner.backward(step, chunk, last)
        step.run()
        if not self.job.config.overlap:
            copies += self._copy(step, gradients, to_host=True)
        step.wait(*copies)

    def update(self, step: StepBuilder, share: float) -> None:
        if not self._moves_state:
            return self.inner.update(step, share)
        assert step.stage is not None
        chunks, allocation = self.job.chunks_on(step.stage), self.job.allocation
        trained = sum(chunk.weight_bytes - chunk.frozen_bytes for chunk in chunks) * self.shard_share(chunks)
        # It reads and writes the weights and the state, and reads the gradients.
        traffic = 2 * (self._optimizer_bytes(step.stage) + trained) + sum(map(self._gradients, chunks))
        step.await_collectives()  # the gradients must be reduced first
        step.work("update on the CPU", "optimizer", traffic / update_rate(allocation))
        if self.what == "optimizer":
            step.wait(*self._copy(step, trained))
        self.inner.update(step, 0.0)

    def memory(self, whole: Memory, stage: int, moment: Moment) -> Memory:
        held, chunks = self.inner.memory(whole, stage, moment), self.job.chunks_on(stage)
        blocks = [block for chunk in chunks for block in chunk.blocks]
        if not self._moves_state:
            sizes = [block.activation_bytes for block in blocks if block.is_layer]
            largest = max(sizes, default=(whole.activations or 0.0) / UNKNOWN_BLOCKS)
            return replace(held, activations=held.activations and min(held.activations, BLOCKS_IN_FLIGHT * largest))
        held = replace(held, optimizer=0.0, slack=0.0, temporaries=0.0 if moment.at == "update" else held.temporaries)
        if self._each_pass or (self._moves_gradients and self.job.config.accumulation == 1):
            held = replace(held, gradients=0.0)
        if self.what == "parameters":
            held = replace(held, parameters=0.0)
        if self._moves_gradients or self.what == "parameters":  # one rank has no strategy that counts these
            sizes = [block.parameter_bytes + block.frozen_bytes * (self.what == "parameters") for block in blocks]
            largest = max(sizes, default=whole.parameters / UNKNOWN_BLOCKS)
            held = replace(held, buffers=held.buffers or BLOCKS_IN_FLIGHT * largest)
        return held

    def host_bytes(self, stage: int) -> float:
        """Return what one rank of a stage keeps in the host's memory. The CPU updates from gradients in fp32."""
        chunks, (stages, _, microbatches) = self.job.chunks_on(stage), self.job.pipeline
        if not self._moves_state:
            return sum(map(self._activations, chunks)) * min(stages - stage, microbatches)
        config, gradients = self.job.config, sum(map(self._gradients, chunks))
        widened = config.weights == "master" and config.state_precision == "fp32" and not config.trainer.fp32_gradients
        copies = 1 if not widened else 3 if self.what == "parameters" else 2
        return self._optimizer_bytes(stage) + copies * gradients + sum(map(self._weights, chunks))

    def _optimizer_bytes(self, stage: int) -> float:
        share = trainable_share(self.job, stage) * self.shard_share(self.job.chunks_on(stage))
        return (self.job.workload.optimizer_bytes or 0.0) * share

    def _activations(self, chunk: Chunk) -> float:
        """The layers' only: the loss needs what the head saves at once."""
        if self._moves_state:
            return 0.0
        layers = [block.activation_bytes for block in chunk.blocks if block.is_layer]
        return sum(layers) if layers else chunk.activation_bytes or 0.0

    def _weights(self, chunk: Chunk) -> float:
        if self.what != "parameters":
            return 0.0
        return chunk.weight_bytes * (self.shard_share([chunk]) if self.job.config.zero_stage == 3 else 1.0)

    def _gradients(self, chunk: Chunk) -> float:
        return sum(one.bytes for one in chunk.own(self.job.workload.gradients)) * self.shard_share([chunk])

    def _copy(self, step: StepBuilder, size: float, *, to_host: bool = False) -> list[After]:
        """Queue a copy by every rank at once. A GPU that has a link of its own to the CPU shares it with nothing."""
        if not size:
            return []
        name, device = "copy to host" if to_host else "copy from host", match_device(self.job.workload.device)
        if device and device.host_bandwidth:
            phase = Phase(0.0, (), fixed_s=size / device.host_bandwidth)
        else:
            phase = Phase(0.0, (Bundle(self._loads[to_host], size),))
        return [step.send(name, Transfer(name, size, "direct", (phase,)), stream=name)]

    @cached_property
    def _loads(self) -> dict[bool, Load]:
        """By whether they go to the host."""
        allocation, devices = self.job.allocation, range(self.job.allocation.per_node)
        flows = {True: [Flow(at, HOST, 1.0) for at in devices], False: [Flow(HOST, at, 1.0) for at in devices]}
        return {way: allocation.cluster.route([IntraNode(allocation.nodes, tuple(own))]) for way, own in flows.items()}
