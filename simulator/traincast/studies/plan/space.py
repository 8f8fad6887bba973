"""The layouts that a plan tries, one decision after another. Whatever the case already sets stays as it is."""

from collections.abc import Iterator
from functools import cache
from itertools import chain, product
from math import ceil, gcd, isqrt

from traincast.config.framework_rules import RULES, Rules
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

    def __init__(self, case: Case, max_global_batch: int | None = None, *, last_resort: bool = False) -> None:
        """As a `last_resort`, every layout offloads its activations."""
        self.case, self.max_global_batch = case, case.settings.global_batch or max_global_batch or 0
        self.given = case.settings.model_fields_set
        # A batch for each GPU, with no global one, asks for data parallelism alone.
        self.model = case.architecture if case.settings.global_batch or not case.settings.batch else None
        self._per_node = case.settings.devices_per_node or case.topology.node.devices
        self.framework = case.settings.stated.get("framework") or case.source.facts(case.settings).defaults.framework
        self.rules, self.last_resort = RULES[self.framework] if case.architecture else Rules(), last_resort
        offers = self.rules.offers.get("offload", ()) if self.model and "offload" not in self.given else ()
        self.offloads = [str(what) for what in offers if what != "none"]
        self.savings = cache(self._savings)

    def layouts(self) -> Iterator[Choices]:
        """Yield every layout, with every recomputation. Some break a rule of the model."""
        for split in self.splits():
            microbatches = with_choices(self.case, split).config.accumulation
            for pipeline, sharding in product(self.pipelines(split, microbatches), self.shardings(split)):
                choices = {**split, **pipeline, **sharding}
                savings = self.savings(self._value(choices, "pp") * self._value(choices, "virtual_stages"))
                for saving, offload in product(chain(*savings), [{}, *self.offloadings()]):
                    yield {**choices, **saving, **offload}

    def choices_of(self, run: Case) -> Choices:
        """Return the settings of a run that this space leaves open, or none if it is outside the space."""
        stated, asked = run.settings.stated, self.case.settings.stated
        layout = {key: value for key, value in stated.items() if key not in _SIZES}
        if any(asked.get(key, value) != value for key, value in layout.items()) or not self.case.settings.global_batch:
            return {}
        written = {key: f"{value} s" if key in _TIMES else value for key, value in layout.items()}
        return self._open(written | {"batch": run.workload().batch or 1})

    def splits(self) -> Iterator[Choices]:
        """Yield the sizes of the mesh's axes, with each dispatcher, loss and micro-batch."""
        devices, tried = self.case.devices, self._axis_sizes()
        for sizes in product(*(tried[axis] if axis in tried else [self._value({}, axis)] for axis in AXES)):
            mesh = dict(zip(AXES, sizes, strict=True))
            replica = mesh["tp"] * mesh["cp"] * mesh["pp"]
            if devices % replica == 0 and devices % (mesh["ep"] * mesh["pp"]) == 0:
                chosen = {axis: mesh[axis] for axis in tried}
                batches = self._batches(devices // replica, mesh["cp"], mesh["pp"])
                yield from ({**chosen, **own, **batch} for own, batch in product(self._kernels(mesh), batches))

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
        allowed = {axis: [size for size in tried[axis] if self.rules.allows(axis, size)] for axis in tried}
        return {axis: values for axis, values in allowed.items() if axis not in self.given and values != [1]}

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

    def _kernels(self, mesh: dict[str, int]) -> list[Choices]:
        """Return the dispatchers and the losses; and what the framework needs beside cp or ep."""
        if not self.model:
            return [{}]
        options: dict[str, list[str | bool]] = {}
        if len(losses := self.rules.offers.get("loss", ())) > 1:
            options["loss"] = list(map(str, losses))
        if mesh["cp"] > 1 and not self.rules.allows("cp_method", "ring"):
            options["cp_method"] = ["all-to-all"]
        if self.model.experts and mesh["ep"] > 1:
            node, gpu = self.case.topology.node, self.case.source.gpu
            has_nvlink = bool(node.link and node.link.kind == "nvlink")
            names = {"all-to-all": True, "all-gather": mesh["ep"] <= self.model.experts.top_k}
            names["deepep"] = has_nvlink and gpu.architecture.startswith(("hopper", "blackwell"))
            options["ep_dispatch"] = [name for name in names if names[name] and self.rules.allows("ep_dispatch", name)]
            if self.framework == "torchtitan":
                options["cuda_graphs"] = [False]
        options = {key: values for key, values in options.items() if key not in self.given}
        return [dict(zip(options, values, strict=True)) for values in product(*options.values())]

    def pipelines(self, split: Choices, microbatches: int) -> list[Choices]:
        """Return the schedules, each with its virtual stages, cut by the count of layers or by their time."""
        if (pp := self._value(split, "pp")) == 1 or not self.model:
            return [{}]
        settings, layers = self.case.settings, len(self.model.layers)
        names = [name for name in ("1f1b", "interleaved", "zb-1p", "zb-v") if self.rules.allows("schedule", name)]
        several, whole_rounds = _virtual_stages(layers, pp, microbatches), microbatches % pp == 0
        counts = {"interleaved": several if whole_rounds or "schedule" in self.given else [], "zb-v": [2]}
        counts["zb-1p"] = [2] if self.framework == "torchtitan" else [1]
        found: list[Choices] = []
        for name in [settings.schedule] if "schedule" in self.given else names:
            for count in [settings.virtual_stages] if "virtual_stages" in self.given else counts.get(name, [1]):
                if pp * count <= layers + 2 and (count > 1 or name != "interleaved" or "schedule" in self.given):
                    own: Choices = {"schedule": name, "virtual_stages": count}
                    slots = {"embedding_slots": True} if (layers + 2) % (pp * count) == 0 else {}
                    found.append(self._open({**own, **slots}))
                    if not self.given & {"balance_stages", "embedding_slots"}:
                        found.append(self._open({**own, "balance_stages": True}))
        return found

    def shardings(self, split: Choices, *, hybrid: bool = True) -> list[Choices]:
        """Return the data-parallel strategies. Beneath a pipeline, weights stay gathered, as frameworks keep them."""
        tp, cp, pp = (self._value(split, axis) for axis in ("tp", "cp", "pp"))
        ranks, strategy = self.case.devices // (tp * pp), self.case.settings.stated.get("strategy")
        if ranks == 1 or strategy not in (None, "ddp", "fsdp"):
            return [{}]
        options: list[Choices] = []
        sharding_given = self.given & {"zero_stage", "shard_gpus", "shard_nodes"}
        if strategy == "ddp" or not (strategy or sharding_given or pp > 1):
            options += [{"strategy": "ddp"}] + [{"strategy": "ddp", "bucket_size": LARGE_BUCKET}] * (not self.model)
        stages = [stage for stage in (1, 2, 3) if self.rules.allows("zero_stage", stage)]
        if "zero_stage" in self.given:
            stages = [self.case.settings.zero_stage]
        elif pp > 1:
            stages = stages[:1]
        nodes = (HYBRID_STEP**power for power in range(11 if self.model else 1))
        groups = [count * self._per_node // tp for count in nodes if "shard_nodes" not in self.given]
        hybrids = [size for size in groups if 1 < size < ranks and ranks % size == 0 and size % cp == 0]
        for stage in stages if strategy != "ddp" else ():
            sharded: Choices = {"strategy": "fsdp", "zero_stage": stage}
            options.append(sharded)
            if hybrid and (self.model if stage == 1 else pp == 1):
                options += [{**sharded, "shard_gpus": size} for size in hybrids]
        return list({tuple(one.items()): one for one in map(self._open, options)}.values())

    def _savings(self, chunks: int) -> list[list[Choices]]:
        """Return ladders of recomputation, each from the least to the most. The first has none."""
        first: Choices = {"offload": "activations"} if self.last_resort else {}
        if not self.model or "recompute" in self.given:
            return [[first]]
        ladders: list[list[Choices]] = [[{**first, "recompute": "none"}]]
        if self.rules.allows("recompute", "selective"):
            ladders.append([{**first, "recompute": "selective"}])
        layers = len(self.model.layers) / chunks  # frameworks count the recomputed layers of each chunk
        whole = "recompute_share" in self.given or "recompute_share" in self.rules.offers
        full: Choices = {**first, "recompute": "full"}
        shares = () if whole else range(1, ceil(layers))
        return [*ladders, [*({**full, "recompute_share": round(some / layers, 4)} for some in shares), full]]

    def offloadings(self) -> list[Choices]:
        """Return the ways to keep state in the host's memory."""
        return [{"offload": what} for what in self.offloads if what != "activations" and not self.last_resort]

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
