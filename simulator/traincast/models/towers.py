"""The encoders of images and sound that come before a language model. Every rank of the first stage holds them whole.

A tower that gets no input has no gradients, and so no optimiser's state: only its weights take memory.
"""

from collections.abc import Callable
from dataclasses import replace

from traincast.models.additions import add_weights
from traincast.models.architecture import Layer, Tower
from traincast.models.counts import image_patches, layer_parameters
from traincast.models.modules import Modules
from traincast.models.tape import Compute, Item, Tape

LayerMaker = Callable[[Modules, Layer], Tape]


def add_towers(modules: Modules, tape: Tape, layer: LayerMaker) -> None:
    for tower in modules.model.towers:
        if tower.encoder and modules.config.images:
            _encode(modules, tape, tower, layer)
        else:
            tape.frozen_bytes += tower.parameters * modules.size


def _encode(text: Modules, tape: Tape, tower: Tower, layer: LayerMaker) -> None:
    """Tensor- and context-parallel ranks each encode all the images of their samples."""
    encoder, config = tower.encoder, text.config
    assert encoder
    whole = config.changed(tp=1, cp=1, ep=1, expert_tp=1)
    images, patches = text.batch * config.images, image_patches(tower, config.image_size)
    modules = replace(text, model=encoder, config=whole, batch=images, sequence=patches)
    modules.linear(tape, "vision.patch", tower.patch_width, encoder.hidden, in_layer=False)
    tapes = {kind: layer(modules, kind) for kind in encoder.kinds}
    for at, kind in enumerate(encoder.layers):
        own = tapes[kind]
        backward = [_named(item, f"vision.layers.{at}.") for item in own.backward_items()]
        tape.add(list(own.forward), list(backward), own.saved_bytes)
        tape.frozen_bytes += own.frozen_bytes
        tape.working_bytes = max(tape.working_bytes, own.working_bytes)
    tokens = images * (patches // tower.merged)
    for at, (inputs, outputs) in enumerate(tower.projections):
        modules.linear(tape, f"vision.projection.{at}", inputs, outputs, tokens=tokens, in_layer=False)
    matrices = tower.patch_width * encoder.hidden + sum(inputs * outputs for inputs, outputs in tower.projections)
    add_weights(modules, tape, "vision.positions", tower.parameters - layer_parameters(encoder) - matrices)


def _named(item: Item, prefix: str) -> Item:
    if not isinstance(item, Compute):
        return item
    return item._replace(ready=tuple(one._replace(name=prefix + one.name) for one in item.ready))
