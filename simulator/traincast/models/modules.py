"""The modules that transformers are made of, as one rank runs them: linear layers, norms and activations.

Tensor parallelism follows Megatron (arXiv:1909.08053), and sequence parallelism arXiv:2205.05198.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from msgspec.structs import replace

from traincast.config.choices import Precision
from traincast.config.frameworks import Framework
from traincast.config.resolve import JobConfig
from traincast.devices.op import Op
from traincast.devices.roofline import SMALL_LAUNCH_S
from traincast.models.architecture import Architecture, Mlp
from traincast.models.tape import FP32, Compute, Item, OpMaker, Send, Tape, TrainedTensor

VOCABULARY_MULTIPLE = 128
# With their scales: nf4's are themselves quantised (arXiv:2305.14314), and int4 has one and a zero for 128 weights.
QUANTISED_BITS = {"nf4": 4.127, "int4": 4.156, "int8": 8.0}

Kernels = tuple[int, int]  # in forward, and in backward
FUSED_KERNELS: Kernels = (1, 1)
# Of Hugging Face's eager code, counted on fake tensors.
RMS_NORM_KERNELS, ROTARY_KERNELS, GATE_KERNELS = (6, 14), (10, 14), (2, 3)
ADAPTER_KERNELS = (4, 4)  # in PEFT, beside the products: casts, the scale and the sum


@dataclass(frozen=True)
class Modules:
    model: Architecture
    config: JobConfig
    ops: OpMaker
    batch: int
    sequence: int
    precision: Precision  # of the layers' products
    domain_gpus: int  # that NVLink joins

    @cached_property
    def framework(self) -> Framework:
        return self.config.trainer

    @cached_property
    def tokens(self) -> int:
        """That a rank's products see."""
        return self.batch * self.sequence // self.config.cp

    @cached_property
    def splits_sequence(self) -> bool:
        return self.config.tp > 1 and self.config.sequence_parallel

    @cached_property
    def own_tokens(self) -> int:
        """That a rank's norms and residuals see."""
        return -(-self.tokens // self.config.tp) if self.splits_sequence else self.tokens

    @cached_property
    def size(self) -> int:
        """Bytes of one activation."""
        return self.ops.pricer.element_bytes

    @cached_property
    def state_size(self) -> int:
        """Bytes of one of the optimiser's moments."""
        return self.size if self.config.state_precision == "bf16" else FP32

    @cached_property
    def weight_size(self) -> int:
        """Bytes of a trained weight, as the model stores it."""
        return self.size if self.config.weights == "master" else self.state_size

    @cached_property
    def residual_size(self) -> int:
        return FP32 if self.casts else self.size

    @cached_property
    def gradient_size(self) -> int:
        framework, bits = self.framework, self.config.reduce_bits
        if self.config.weights != "master" or self.state_size == self.size:
            return self.weight_size
        if bits and not framework.deepspeed:  # they are reduced in the buffer that they add up in
            return bits // 8
        return FP32 if framework.fp32_gradients and self.precision != "fp16" else self.size

    @cached_property
    def fused(self) -> bool:
        return self.config.fused_kernels or self.config.compiled

    @cached_property
    def _autocasts(self) -> bool:
        """Trained weights are fp32, and each product casts its inputs."""
        return self.config.weights == "autocast" and self.weight_size != self.size

    @cached_property
    def casts(self) -> bool:
        """The same holds for the model's own weights. Frozen ones are kept in 16 bits."""
        return self._autocasts and not self.config.lora_rank

    @cached_property
    def casts_adapters(self) -> bool:
        """PEFT's fp32 adapters each widen their input, and autocast narrows it again into a copy that is saved."""
        return self._autocasts and bool(self.config.lora_rank) and not self.config.compiled

    @cached_property
    def dropout(self) -> bool:
        return self.model.dropout or self.framework.dropout

    def parameters(
        self, tape: Tape, name: str, axis: Literal["dp", "expert_dp"] = "dp", *, packs: bool = False, **elements: int
    ) -> tuple[TrainedTensor, ...]:
        """Return those of a module's parameters that are trained. A quantised base `packs` it, and all experts."""
        if self.config.lora_rank:
            packing = self.config.frozen_precision if packs or axis == "expert_dp" else None
            tape.frozen_bytes += sum(elements.values()) * (QUANTISED_BITS[packing] / 8 if packing else self.size)
            return ()
        return tuple(TrainedTensor(f"{name}.{part}", count, axis) for part, count in elements.items() if count)

    def linear(
        self,
        tape: Tape,
        name: str,
        inputs: int,
        outputs: int,
        split: Literal["columns", "rows"] | None = None,
        *,
        bias: bool = False,
        tokens: int | None = None,
        saves: bool = True,
        in_layer: bool = True,
        shared_weight: bool = False,
        padded: bool = False,
        projections: int = 1,
    ) -> None:
        """The sizes are this rank's. Split by columns it takes the whole input; by rows it sums outputs.

        It stands for so many `projections` of one input, which plain modules keep apart.
        """
        tokens, tp = tokens or self.tokens, self.config.tp
        split = split if tp > 1 else None
        apart = projections if self.framework.plain_modules and not self.model.positions else 1
        overlaps = bool(split and self.config.tp_overlap and self.splits_sequence and in_layer)
        precision = self.precision if in_layer else self.ops.pricer.precision
        weight = 0 if shared_weight else inputs * outputs
        trained = self.parameters(tape, name, packs=in_layer, bias=bias * outputs, weight=weight)
        if padded and (self.config.compiled or not self.framework.general):  # to suit the tensor cores
            outputs = -(-outputs // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        product = self.ops.product(name, tokens, inputs, outputs, precision=precision, pieces=tp if overlaps else 1)
        input_gradient = self.ops.product(f"{name} input gradient", tokens, outputs, inputs, precision=precision)
        unpack = self._unpack(tape, name, inputs * outputs, apart) if in_layer else []
        forward: list[Op | Item] = [*self._cast(name, inputs * outputs), *unpack, launched(product, apart)]
        later: list[Op | Item] = []
        if not self.config.lora_rank:
            gradient = self.ops.product(
                f"{name} weight gradient", inputs, tokens, outputs, precision=precision, grows="k"
            )
            later = self.weight_gradient(launched(gradient, apart), trained, inputs * outputs, bias * tokens * outputs)
        elif in_layer and (self.config.lora_targets == "all" or name.startswith("attention")):
            self._adapters(tape, name, (tokens, inputs, outputs), apart, forward, later)
        backward: list[Op | Item] = [launched(input_gradient, apart), *unpack, *later]
        if split:
            forward, backward = self._joined(
                split, tokens * (inputs if split == "columns" else outputs), forward, backward, overlaps
            )
        regathers = split == "columns" and self.splits_sequence and self.framework.overlaps_backward
        saved = tokens * inputs * (1 if precision == "fp8" else self.size) / (tp if regathers else 1)
        if self._autocasts and not self.config.compiled:  # each projection casts the input for itself
            saved *= apart
        copy = inputs * outputs * self.size if self.casts else 0  # of the weights, which autocast keeps for backward
        tape.add(forward, backward, copy + (saved if saves and later else 0.0))
        tape.cast_bytes += copy
        tape.product_bytes += (self.own_tokens if split == "rows" else tokens) * outputs * self.size

    def _cast(self, name: str, elements: int) -> list[Op]:
        if not self.casts:
            return []
        return [self.ops.stream(f"{name} cast", 0, fixed=elements * (FP32 + self.size))]

    def _unpack(self, tape: Tape, name: str, elements: int, apart: int) -> list[Op]:
        """Return what expands a quantised weight to 16 bits, as each product with it needs."""
        if not (self.config.lora_rank and (packing := self.config.frozen_precision)):
            return []
        tape.unpacked_bytes = max(tape.unpacked_bytes, elements * self.size / apart)
        traffic = elements * (QUANTISED_BITS[packing] / 8 + self.size)
        return [launched(self.ops.stream(f"{name} unpack", 0, kernels=3, fixed=traffic), apart)]

    def weight_gradient(
        self, product: Op, trained: tuple[TrainedTensor, ...], elements: int, summed: int = 0
    ) -> list[Op | Item]:
        """Return the product for a weight's gradient, and what stores that and a bias's sum."""
        framework, traffic = self.framework, 0
        if self.casts:
            traffic += self.size + FP32
        if self.config.accumulation > 1 and not framework.fused_accumulation and self.config.weights != "sharded":
            traffic += 2 * self.gradient_size + self.residual_size
        if framework.fused_accumulation:  # the product ends by reading and writing the stored gradient
            more = elements * (2 * self.gradient_size - self.size)
            product = replace(product, seconds=product.seconds + self.ops.stream("", 0, kernels=0, fixed=more).seconds)
        if not traffic and not summed:
            return [Compute(self._hooked(product, trained), trained, weights_only=True)]
        store = self.ops.stream(f"{product.name} store", summed * self.size, fixed=elements * traffic)
        return [Compute(product, weights_only=True), Compute(self._hooked(store, trained), trained, weights_only=True)]

    def _hooked(self, op: Op, trained: tuple[TrainedTensor, ...]) -> Op:
        """A trainer with master weights runs a Python hook for each new gradient, which moves it to its own buffer."""
        hooks = len(trained) * (self.config.weights == "master")
        return replace(op, launch_s=op.launch_s + hooks * self.config.launch_cost)

    def _adapters(
        self,
        tape: Tape,
        name: str,
        shape: tuple[int, int, int],
        count: int,
        forward: list[Op | Item],
        later: list[Op | Item],
    ) -> None:
        """Add an adapter for each of `count` projections."""
        (tokens, inputs, outputs), rank = shape, self.config.lora_rank or 0

        def product(part: str, m: int, k: int, n: int) -> Op:
            return launched(self.ops.product(f"{name}.{part}", m, k, n, batch=count), count)

        for part, rows, columns, elements in (
            ("lora_A", inputs, rank, count * inputs * rank),
            ("lora_B", rank, -(-outputs // count), rank * outputs),
        ):
            forward.append(product(part, tokens, rows, columns))
            trained = (TrainedTensor(f"{name}.{part}.weight", elements),)
            later[:0] = [
                product(f"{part} input gradient", tokens, columns, rows),
                Compute(product(f"{part} weight gradient", rows, tokens, columns), trained, weights_only=True),
            ]
        # Its output is scaled and added, and so is its input's gradient. Fp32 adapters cast the input there and back.
        eager, (ahead, back) = not self.config.compiled, ADAPTER_KERNELS
        out, into = tokens * outputs * self.size, count * tokens * inputs * self.size
        casts = 6 * into if self.casts_adapters else 0
        scale = 2 * out if eager else 0
        added = self.ops.stream(f"{name} adapter sum", 3 * out + scale + casts, kernels=count * ahead if eager else 1)
        summed = self.ops.stream(f"{name} adapter sum", 3 * into + scale + casts, kernels=count * back if eager else 1)
        forward.append(added)
        later.insert(0, summed)
        tape.saved_bytes += count * tokens * rank * self.size

    def _joined(
        self, split: str, elements: int, forward: list[Op | Item], backward: list[Op | Item], overlaps: bool
    ) -> tuple[list[Op | Item], list[Op | Item]]:
        """Return a linear layer's passes with the exchanges of tensor parallelism."""
        size = elements * self.size
        gather = [Send("all-gather", size, "tp", beside=int(overlaps))] if self.splits_sequence else []
        total = Send("reduce-scatter" if self.splits_sequence else "all-reduce", size, "tp")
        if split == "rows":
            return [total._replace(beside=len(forward)), *forward] if overlaps else [*forward, total], [
                *gather,
                *backward,
            ]
        hides = (self.framework.overlaps_backward or overlaps) and len(backward) > 1 and not self.config.splits_backward
        again = [one._replace(beside=1) for one in gather] if hides and self.framework.overlaps_backward else []
        return [*gather, *forward], [*again, backward[0], total._replace(beside=int(hides)), *backward[1:]]

    def norm(self, tape: Tape, name: str, width: int, rows: int | None = None, *, of_residual: bool = True) -> None:
        """PyTorch has one kernel for a layer norm; an unfused RMS norm is several passes in fp32."""
        elements, size = (rows or self.own_tokens) * width, self.residual_size if of_residual else self.size
        trained = self.parameters(tape, name, weight=width, bias=width * (self.model.norm == "layer" and of_residual))
        cast = size + self.size if size != self.size else 0
        if self.fused or self.model.norm == "layer":
            forward, backward, saved, kernels = 2 * size + cast, 5 * size + cast, size, FUSED_KERNELS
        else:
            forward, backward = 4 * self.size + 7 * FP32, 7 * self.size + 14 * FP32
            normalised = FP32 if self.model.wide_norms else size
            saved, kernels = FP32 + (normalised if trained else 0), RMS_NORM_KERNELS
        gradient = self.ops.stream(name, elements * backward, kind="norm", kernels=kernels[1])
        tape.add(
            [self.ops.stream(name, elements * forward, kind="norm", kernels=kernels[0])],
            [Compute(self._hooked(gradient, trained), trained)],
            elements * saved,
        )

    def pointwise(
        self,
        tape: Tape,
        name: str,
        forward: float,
        backward: float,
        saves: float = 0.0,
        unfused: Kernels = FUSED_KERNELS,
    ) -> None:
        """`forward`, `backward` and `saves` are bytes."""
        ahead, back = FUSED_KERNELS if self.fused else unfused
        ops = [self.ops.stream(name, forward, kernels=ahead), self.ops.stream(name, backward, kernels=back)]
        if not self.fused:  # PyTorch's own elementwise kernels need no plan
            ops = [replace(op, launch_s=op.kernels * SMALL_LAUNCH_S) for op in ops]
        tape.add([ops[0]], [ops[1]], saves)

    def activation(self, tape: Tape, name: str, elements: int, *, gated: bool = False) -> None:
        """`elements` are those of its output."""
        passes = (2, 3, 1) if not gated else (3, 5, 2) if self.fused else (5, 9, 3)
        forward, backward, saves = (count * elements * self.size for count in passes)
        self.pointwise(tape, name, forward, backward, saves, GATE_KERNELS if gated else FUSED_KERNELS)

    def _composed_gelu(self, tape: Tape, name: str, elements: int) -> None:
        """Add `gelu_new`, which saves its input, the tanh and both factors. On CUDA, autocast widens the cube."""
        wide = elements * self.residual_size
        self.pointwise(tape, name, 18 * wide, 28 * wide, 3 * wide + elements * self.size, (8, 12))

    def residual(self, tape: Tape, name: str) -> None:
        elements = self.own_tokens * self.model.hidden
        mask = 0 if not self.dropout else 1 if self.fused else 2 * self.size + 1
        forward, backward = (
            2 * self.residual_size + self.size + mask,
            3 * self.residual_size + (2 * self.size + 1) * self.dropout,
        )
        self.pointwise(tape, name, elements * forward, elements * backward, elements * self.dropout)

    def mlp(self, tape: Tape, name: str, mlp: Mlp) -> None:
        hidden, own = self.model.hidden, -(-mlp.ffn // self.config.tp)
        self.linear(
            tape,
            f"{name}.up",
            hidden,
            own * (2 if mlp.gated else 1),
            "columns",
            bias=mlp.bias,
            projections=1 + mlp.gated,
        )
        if mlp.composed_gelu and self.config.framework in ("huggingface", "deepspeed") and not self.fused:
            self._composed_gelu(tape, f"{name}.activation", self.tokens * own)
        else:
            self.activation(tape, f"{name}.activation", self.tokens * own, gated=mlp.gated)
        self.linear(tape, f"{name}.down", own, hidden, "rows", bias=mlp.bias)


def launched(op: Op, times: int) -> Op:
    """Return an operation whose work the host launches in so many parts."""
    return op if times == 1 else replace(op, launch_s=op.launch_s * times)
