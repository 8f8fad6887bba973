"""One steady training step of one rank, with all that its cluster added taken out.

A step is one list of operations that holds two timelines. The host spends `launch_s` on each
operation and then queues it; the device runs the queue in order, each for `seconds`. The host runs
ahead until an operation has `sync` set, where it waits for the device to finish that operation.
Host time with no launch, and a wait in the middle of it, are operations of zero `seconds`.
On a CPU the two timelines are one: all time, gaps included, is in `seconds`, and `launch_s` is zero.

Where a model is split by tensor, context or expert parallelism, the step is that of one rank's part, through all the
layers, with the exchanges that join the parts. Its blocks tell a pipeline where it may be cut.

The workload leaves out waiting for the network, for other ranks and for input, the copies that DDP
makes, and the slowdown of kernels that overlapped a collective. The simulation adds those.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, get_args

from msgspec import Meta
from msgspec.structs import replace

from traincast.config.choices import Precision
from traincast.devices.op import Amount, Axis, Op, Operation, Record

Basis = Literal["measured", "calibrated", "projected"]  # strongest first

UNNAMED_GPU = "unknown GPU"  # the device of a trace that names none

Whole = Annotated[int, Meta(ge=0, le=2**62)]
AtLeastOne = Annotated[int, Meta(ge=1, le=2**31)]


class Gradient(Record, frozen=True):
    """A gradient that the ranks average. It is ready once the device has finished `ops[ready_after]`."""

    bytes: Whole
    ready_after: Whole
    name: str = ""
    dtype: str = "float32"
    axis: Literal["dp", "expert_dp"] = "dp"  # the ranks that average it


class Exchange(Record, frozen=True):
    """A collective that is not gradient sync. `bytes` is the whole buffer, as nccl-tests counts it."""

    operation: Operation
    bytes: Whole
    issued_after: Whole  # index of the last operation before it
    awaited_before: Whole  # index of the first operation that needs it; len(ops) for the end of the step
    axis: Axis = "world"


class Block(Record, frozen=True):
    """A module that stays whole on one pipeline stage: a layer, an embedding or a head.

    Blocks come in forward's order. Their ranges of `ops` follow one another through forward, and back through backward.
    """

    name: str
    forward: tuple[Whole, Whole]  # its first operation, and the one after its last
    backward: tuple[Whole, Whole]
    parameter_bytes: Whole = 0  # trainable weights, as they are stored
    frozen_bytes: Whole = 0
    activation_bytes: Amount = 0.0  # saved for backward
    working_bytes: Amount = 0.0  # the most that it holds besides, while it runs
    output_bytes: Whole = 0
    is_layer: bool = True  # layers are shared out among stages; other blocks stay beside their neighbours
    weight_ops: Whole = 0  # backward ends with this many operations that compute only the weights' gradients
    tied_bytes: Whole = 0  # gradients of weights that it shares with the first block


class ModelSize(Record, frozen=True):
    """The parameters and FLOPs of the whole model, however it is split."""

    parameters: Whole
    sequence: AtLeastOne  # tokens in a sample
    flops: Amount  # of a sample's forward and backward passes, with nothing recomputed
    padding: Annotated[float, Meta(ge=0, lt=1)] = 0.0

    @property
    def tokens(self) -> float:
        """The tokens of a sample that are not padding."""
        return self.sequence * (1 - self.padding)

    recorded: bool = False  # from a script, and not counted from a shape as a known framework runs it


class Sharding(Record, frozen=True):
    """How many ways the model was already split when its operations were recorded or counted."""

    tp: AtLeastOne = 1
    cp: AtLeastOne = 1
    ep: AtLeastOne = 1
    expert_tp: AtLeastOne = 1
    pp: AtLeastOne = 1  # above one, the operations are those of a single stage, for all its micro-batches


class Input(Record, frozen=True):
    """One rank's input pipeline: it makes a step's batch in `batch_s`, at most `prefetch` batches ahead.

    With `prefetch` zero the training loop makes each batch itself.
    """

    batch_s: Amount
    prefetch: Whole = 0


class ShardUnit(Record, frozen=True):
    """Parameters that a traced sharded job sent together. Sizes are as they travelled."""

    weight_bytes: Amount  # trainable weights that are gathered
    frozen_bytes: Amount
    regathered_bytes: Amount  # gathered again for backward
    gradient_bytes: Amount
    forward_at: Whole  # the first operation of forward that needs it
    backward_at: Whole  # and of backward
    ready_at: Whole  # the number of operations done when its gradients are ready
    weight_dtype: str = "float32"
    gradient_dtype: str = "float32"
    axis: Literal["dp", "expert_dp"] = "dp"
    gathered_by: Operation = "all-gather"
    reduced_by: Operation = "reduce-scatter"


class Traced(Record, frozen=True):
    """How the job ran when it was recorded: the defaults for predicting it, and what a replay must match."""

    strategy: Literal["none", "ddp", "fsdp"] = "none"
    library: Literal["nccl", "gloo"] = "nccl"
    ranks: AtLeastOne = 1
    step_s: Amount | None = None
    bucket_bytes: AtLeastOne | None = None  # DDP's bucket_cap_mb, where the job set it
    copy_in_s: Amount | None = None  # device time a step spent copying gradients into DDP's buckets
    copy_out_s: Amount | None = None  # and back out
    copy_in_launch_s: Amount = 0.0  # host time a step spent launching those copies
    copy_out_launch_s: Amount = 0.0
    overlap_slowdown: Amount | None = None  # the factor taken out of work that ran beside a collective, if any did
    shards: AtLeastOne | None = None  # under fsdp, the ranks that shared the optimiser's work; by default all
    units: tuple[ShardUnit, ...] = ()  # in backward's order
    sent: tuple[tuple[Operation, Whole], ...] | None = None  # a rank's bytes a step, where all sizes were recorded


class Provenance(Record, frozen=True):
    """Where the times came from."""

    basis: Basis
    source: str  # one sentence; for a projection it names the route and the published step time that pins it
    notes: tuple[str, ...] = ()  # assumptions and fallbacks, a sentence each, shown with every result
    error: Amount = 0.0  # standard deviation of the logarithm of the step's compute time


class Workload(Record, frozen=True):
    name: str
    device: str  # a name in the device catalogue where it matches one; "cpu" for a CPU
    ops: tuple[Op, ...]
    gradients: tuple[Gradient, ...]  # in the order they become ready
    provenance: Provenance
    gradients_are_buckets: bool = False  # only the traced buckets (or FSDP units) are known, not single gradients
    buffer_bytes: tuple[Whole, ...] = ()  # the broadcasts that DDP makes before forward
    exchanges: tuple[Exchange, ...] = ()
    input: Input | None = None
    batch: AtLeastOne | None = None  # samples one rank takes in a step, over all its accumulation passes
    image_size: AtLeastOne | None = None
    precision: Precision = "fp32"
    jitter: Amount | None = None  # relative standard deviation of a rank's step, independent between ranks
    activation_bytes: Amount | None = None  # saved for backward, at `batch`
    optimizer_bytes: Amount | None = None  # the optimiser's state
    update_bytes: Amount | None = None  # the update's temporaries; by default, what its operations show
    traced: Traced = Traced()
    blocks: tuple[Block, ...] = ()  # without them, only data parallelism can be simulated
    parameter_bytes: Whole | None = None  # trainable weights, as they are stored; by default the gradients' size
    frozen_bytes: Whole = 0  # weights that get no gradient
    frozen_parameters: Whole = 0  # their number, where a recording has counted them
    sharding: Sharding = Sharding()
    model: ModelSize | None = None
    defaults: tuple[tuple[str, bool | int | float | str], ...] = ()  # settings that its job or framework uses

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def compute_s(self) -> float:
        return sum(op.seconds for op in self.ops)

    @property
    def gradient_bytes(self) -> int:
        return sum(gradient.bytes for gradient in self.gradients)

    @property
    def is_counted(self) -> bool:
        """Whether it is a transformer whose operations were counted from its shape, and not recorded."""
        return self.model is not None and not self.model.recorded

    @property
    def weight_bytes(self) -> int:
        """The bytes of all weights, trainable and frozen."""
        return (self.gradient_bytes if self.parameter_bytes is None else self.parameter_bytes) + self.frozen_bytes

    def noted(self, *notes: str) -> "Workload":
        return replace(self, provenance=replace(self.provenance, notes=(*self.provenance.notes, *notes)))


def weakest(bases: Iterable[Basis]) -> Basis:
    return max(bases, key=get_args(Basis).index)


def lone_step_seconds(workload: Workload) -> float:
    """Return the steady step of one device with no network and no wait for input: what fits are compared with."""
    return steady_step_seconds([(op.launch_s, op.seconds, op.sync) for op in workload.ops])


def steady_step_seconds(ops: Sequence[tuple[float, float, bool]]) -> float:
    """Return the same for operations given as their launch time, their device time and whether the host waits."""
    host = device = previous_end = 0.0
    for _ in range(3):  # by the third step the host's lead over the device has settled
        previous_end = device
        for launch_s, seconds, sync in ops:
            host += launch_s
            device = max(device, host) + seconds
            if sync:
                host = device
    return device - previous_end
