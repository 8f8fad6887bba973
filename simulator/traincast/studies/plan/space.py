"""The layouts that a plan tries, one decision after another. Whatever the case already sets stays as it is."""

from collections.abc import Iterator
from itertools import product
from math import gcd, isqrt

from traincast.predict.case import Case
from traincast.studies.sweeps.choices import Choices, with_choices

AXES = ("tp", "cp", "pp", "ep")

# Limits of the search, each beyond what published large runs use. A setting may pass them.
MAX_TP, MAX_PP, MAX_EP, MAX_VIRTUAL_STAGES = 16, 64, 128, 8
MIN_CONTEXT_SHARE = 2048  # tokens of a sequence for each context-parallel GPU
MAX_PASS_TOKENS = 32_768  # in a micro-batch of more than one sample, for each context-parallel GPU
SMALL_BUBBLE = 0.01  # once it is this share of a step, no more virtual stages are tried
HYBRID_STEP = 4  # hybrid sharding is tried over 1, 4, 16, ... nodes
_SIZES = ("nodes", "devices_per_node", "global_batch", "accumulation")
_TIMES = ("launch_cost", "cycle_time")
LARGE_BUCKET = "100 MiB"


class Space:
    """Without a global batch in the case, the search also chooses that, up to `max_global_batch`."""

    def __init__(self, case: Case, max_global_batch: int | None = None) -> None:
        self.case, self.max_global_batch = case, case.settings.global_batch or max_global_batch or 0
        self.given = case.settings.model_fields_set
        # A batch for each GPU, with no global one, asks for data parallelism alone.
        self.model = case.architecture if case.settings.global_batch or not case.settings.batch else None
        self._per_node = case.settings.devices_per_node or case.topology.node.devices

    def layouts(self) -> Iterator[Choices]:
        """Yield every layout, with every recomputation. Some break a rule of the model."""
        for split in self.splits():
            for rest in product(self.pipelines(split), self.shardings(split), self.recomputations()):
                yield {**split, **rest[0], **rest[1], **rest[2]}

    def choices_of(self, run: Case) -> Choices:
        """Return the settings of a run that this space leaves open, or none if it is outside the space."""
        stated, asked = run.settings.stated, self.case.settings.stated
        layout = {key: value for key, value in stated.items() if key not in _SIZES}
        if any(asked.get(key, value) != value for key, value in layout.items()) or not self.case.settings.global_batch:
            return {}
        written = {key: f"{value} s" if key in _TIMES else value for key, value in layout.items()}
        return self._open(written | {"batch": run.workload().batch or 1})

    def splits(self) -> Iterator[Choices]:
        """Yield the sizes of the mesh's axes, with each micro-batch."""
        devices, tried = self.case.devices, self._axis_sizes()
        for sizes in product(*(tried[axis] if axis in tried else [self._value({}, axis)] for axis in AXES)):
            mesh = dict(zip(AXES, sizes, strict=True))
            replica = mesh["tp"] * mesh["cp"] * mesh["pp"]
            if devices % replica == 0 and devices % (mesh["ep"] * mesh["pp"]) == 0:
                chosen = {axis: mesh[axis] for axis in tried}
                yield from ({**chosen, **batch} for batch in self._batches(devices // replica, mesh["cp"], mesh["pp"]))

    def _axis_sizes(self) -> dict[str, list[int]]:
        if not (model := self.model):
            return {}
        node, sizes = self.case.topology.node, _divisors(self.case.devices)
        joined = max(self._per_node, node.nvlink_domain or 0)
        sequence = self.case.settings.sequence or model.sequence
        heads = gcd(*(layer.mixer.heads for layer in model.kinds))
        tried = {
            "tp": [tp for tp in sizes if tp <= MAX_TP and joined % tp == 0 and heads % tp == 0],
            "cp": [cp for cp in sizes if cp == 1 or (sequence % (2 * cp) == 0 and sequence >= cp * MIN_CONTEXT_SHARE)],
            "pp": [pp for pp in sizes if pp <= min(MAX_PP, len(model.layers))],
        }
        if model.experts:
            tried["ep"] = [ep for ep in sizes if ep <= MAX_EP and model.experts.count % ep == 0]
        return {axis: values for axis, values in tried.items() if axis not in self.given}

    def _batches(self, replicas: int, cp: int, pp: int) -> list[Choices]:
        size, share = self.case.settings, self.max_global_batch // replicas
        if size.global_batch and size.global_batch % replicas:
            return []
        if size.global_batch and self.given & {"batch", "accumulation"}:
            return [{}]
        passes = self.case.settings.accumulation
        if size.batch:
            return [{}] if size.batch * passes <= share else []
        if not self.model:
            if size.global_batch:
                return [{"batch": share // count} for count in _powers_of_two(share) if share % count == 0]
            usual = self.case.workload().batch or 1
            batches = sorted({max(1, usual // 4), max(1, usual // 2), usual, 2 * usual})
            return [{"batch": batch} for batch in batches if batch * passes <= share]
        most = min(share, max(1, MAX_PASS_TOKENS * cp // (size.sequence or self.model.sequence)))
        if size.global_batch:
            return [{"batch": batch} for batch in _divisors(share) if batch <= most and _is_round(batch, share)]
        found: list[Choices] = []
        for batch in _powers_of_two(most):
            count = passes if "accumulation" in self.given else share // batch // pp * pp or share // batch
            if batch * count <= share:
                found.append({"batch": batch, "global_batch": replicas * batch * count})
        return found

    def pipelines(self, split: Choices) -> list[Choices]:
        """Return the schedules, each with its virtual stages. Megatron-LM has no zero-bubble schedule."""
        if (pp := self._value(split, "pp")) == 1 or not self.model:
            return [{}]
        settings, layers = self.case.settings, len(self.model.layers)
        names = [
            "1f1b",
            "interleaved",
            *(["zb-1p", "zb-v"] if self.case.settings.framework in ("torchtitan", "other") else []),
        ]
        microbatches = with_choices(self.case, split).job().pipeline.microbatches
        several, whole_rounds = _virtual_stages(layers, pp, microbatches), microbatches % pp == 0
        found: list[Choices] = []
        for name in [settings.schedule] if "schedule" in self.given else names:
            counts = {"interleaved": several if whole_rounds or "schedule" in self.given else [], "zb-v": [2]}.get(
                name, [1]
            )
            for count in [settings.virtual_stages] if "virtual_stages" in self.given else counts:
                if pp * count <= layers + 2 and (count > 1 or name != "interleaved" or "schedule" in self.given):
                    slots = {"embedding_slots": True} if (layers + 2) % (pp * count) == 0 else {}
                    found.append(self._open({"schedule": name, "virtual_stages": count, **slots}))
        return found

    def shardings(self, split: Choices) -> list[Choices]:
        """Return the data-parallel strategies. Beneath a pipeline, weights stay gathered, as frameworks keep them."""
        tp, cp, pp = (self._value(split, axis) for axis in ("tp", "cp", "pp"))
        ranks, strategy = self.case.devices // (tp * pp), self.case.settings.stated.get("strategy")
        if ranks == 1 or strategy not in (None, "ddp", "fsdp"):
            return [{}]
        options: list[Choices] = []
        sharding_given = self.given & {"zero_stage", "shard_gpus", "shard_nodes"}
        if strategy == "ddp" or not (strategy or sharding_given or pp > 1):
            options += [{"strategy": "ddp"}] + [{"strategy": "ddp", "bucket_size": LARGE_BUCKET}] * (not self.model)
        titan = self.case.settings.framework == "torchtitan"  # it always shards the gradients
        stages = ([2, 3] if titan else [1, 2, 3]) if pp == 1 else [3 if titan else 1]
        if "zero_stage" in self.given:
            stages = [self.case.settings.zero_stage]
        nodes = (HYBRID_STEP**power for power in range(11 if self.model else 1))
        groups = [count * self._per_node // tp for count in nodes if "shard_nodes" not in self.given]
        hybrids = [size for size in groups if 1 < size < ranks and ranks % size == 0 and size % cp == 0]
        for stage in stages if strategy != "ddp" else ():
            sharded: Choices = {"strategy": "fsdp", "zero_stage": stage}
            options += [sharded, *({**sharded, "shard_gpus": size} for size in hybrids if stage > 1 and pp == 1)]
        return list({tuple(one.items()): one for one in map(self._open, options)}.values())

    def recomputations(self) -> list[Choices]:
        """From the least to the most."""
        if not self.model or "recompute" in self.given:
            return [{}]
        return [{"recompute": "none"}, {"recompute": "selective"}, {"recompute": "full"}]

    def _value(self, split: Choices, axis: str) -> int:
        return int(split.get(axis) or getattr(self.case.settings, axis))

    def _open(self, choices: Choices) -> Choices:
        return {key: value for key, value in choices.items() if key not in self.given}


def _virtual_stages(layers: int, pp: int, microbatches: int) -> list[int]:
    """Return the powers of two, and the counts that share the layers out evenly, with or without the two ends."""
    counts: list[int] = []
    for count in range(2, MAX_VIRTUAL_STAGES + 1):
        if count.bit_count() == 1 or layers % (pp * count) == 0 or (layers + 2) % (pp * count) == 0:
            counts.append(count)
            if layers % (pp * count) == 0 and pp - 1 <= SMALL_BUBBLE * count * microbatches:
                break
    return counts


def _divisors(number: int) -> list[int]:
    small = [part for part in range(1, isqrt(number) + 1) if number % part == 0]
    return sorted({*small, *(number // part for part in small)})


def _powers_of_two(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]


def _is_round(batch: int, share: int) -> bool:
    """Tell whether a micro-batch, or the number of them, is a power of two."""
    return batch.bit_count() == 1 or (share // batch).bit_count() == 1
