"""What towers, scans and a quantised checkpoint add to a workload's notes, error and FLOPs."""

from collections.abc import Iterator
from math import hypot

from msgspec.structs import replace

from traincast.config.resolve import JobConfig
from traincast.models.architecture import Architecture, Attention
from traincast.models.counts import image_flops, image_patches
from traincast.models.scan import SCAN
from traincast.workloads.workload import Workload

UNMEASURED_KERNEL_ERROR = 0.7  # assumed: such a kernel may take half the time, or twice
_ON_TRANSFORMERS = ("huggingface", "deepspeed", "pytorch")  # frameworks that may run transformers' own modules


def with_caveats(workload: Workload, model: Architecture, config: JobConfig) -> Workload:
    """Return a transformer's workload with them."""
    if model.vision and config.images and workload.model:
        flops = config.images * image_flops(model.vision, config.image_size) * (2 if config.lora_rank else 3)
        workload = replace(workload, model=replace(workload.model, flops=workload.model.flops + flops))
    attentions = [layer.mixer for layer in model.kinds if isinstance(layer.mixer, Attention)]
    if (
        any(one.sinks or one.capped for one in attentions)
        and config.attention != "standard"
        and config.framework in _ON_TRANSFORMERS
    ):
        workload = workload.noted(
            "A fused kernel is assumed for its attention, which has sinks or capped scores. Unless it is given one, "
            "transformers writes out all such scores: for that, set attention to standard."
        )
    is_sparse = any(one.reach == "sparse" for one in attentions)
    unmeasured_s = sum(
        op.seconds for op in workload.ops if op.name.endswith(SCAN) or (is_sparse and op.kind == "attention")
    )
    if share := unmeasured_s / workload.compute_s:
        error = hypot(workload.provenance.error, share * UNMEASURED_KERNEL_ERROR)
        workload = replace(workload, provenance=replace(workload.provenance, error=error)).noted(
            f"Its {'sparse attention' if is_sparse else 'scans'} ({share:.0%} of compute) had no kernel measured, "
            "so the interval is wider. Fused kernels are assumed: plain PyTorch is several times slower there."
        )
    return workload.noted(*_tower_notes(model, config), *_quantisation_notes(model, config))


def _tower_notes(model: Architecture, config: JobConfig) -> Iterator[str]:
    for tower in model.towers:
        counts = f"The {tower.kind} tower ({tower.parameters / 1e6:,.0f} million parameters) counts in parameters"
        if tower.encoder and config.images:
            patches = image_patches(tower, config.image_size)
            each = f"{patches:,} patches, which make {patches // tower.merged:,} of the sample's tokens"
            yield f"{counts}, memory and time: an image has {each}."
        else:
            yield f"{counts} and memory, but not in time{'; set images to train on images' if tower.encoder else ''}."


def _quantisation_notes(model: Architecture, config: JobConfig) -> Iterator[str]:
    if model.quantised and not config.lora_rank:
        yield (
            "The checkpoint is quantised, but all its weights are trained here, in the job's precision. "
            f"Set lora_rank to keep them frozen as {model.quantised}."
        )
