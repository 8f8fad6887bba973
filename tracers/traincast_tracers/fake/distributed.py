"""Gives a script that starts a process group a fake one. Rank 0 records; the others leave at once."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from traincast_tracers.fake.callers import is_users
from traincast_tracers.fake.deepspeed import pretend_builders
from traincast_tracers.fake.values import FakeTensors
from traincast_tracers.launchers import read_launch
from traincast_tracers.patches import Patches

_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def pretend_group(patches: Patches, fakes: FakeTensors) -> None:
    patches.around(type(os.environ), "__getitem__", _variable)
    if not dist.is_available():
        return
    for owner in (dist, dist.distributed_c10d):
        patches.around(owner, "init_process_group", partial(_join, patches, fakes))
        patches.around(owner, "new_group", _new_group)
        patches.around(owner, "barrier", lambda original, group=None, *_, **__: original(group))
    for name in ("is_nccl_available", "is_gloo_available"):
        patches.put(dist, name, lambda: True)
    patches.around(DeviceMesh, "__init__", lambda original, own, device_type, *a, **k: original(own, "cpu", *a, **k))
    patches.around(DistributedDataParallel, "__init__", _wrap)
    # The simulation adds DDP's copies and exchanges, so the recording must not hold them.
    patches.put(DistributedDataParallel, "forward", lambda own, *args, **kwargs: own.module(*args, **kwargs))


def _variable(original: Callable[..., str], environment: Any, name: str) -> str:
    """A script that insists on a launcher's variable is rank 0 of 1. One that only looks finds none."""
    try:
        return original(environment, name)
    except KeyError:
        if name in _ALONE and is_users(sys._getframe(2).f_code.co_filename):
            return _ALONE[name]
        raise


def _join(
    patches: Patches,
    fakes: FakeTensors,
    original: Callable[..., None],
    backend: Any = None,
    init_method: Any = None,
    timeout: Any = None,
    world_size: int = -1,
    rank: int = -1,
    *_: Any,
    **__: Any,
) -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.testing._internal.distributed.fake_pg import FakeStore  # importing it registers the backend

    launch = read_launch(os.environ)
    if (rank if rank >= 0 else launch.rank) > 0:
        sys.stdout.flush()
        os._exit(0)
    size = world_size if world_size > 0 else launch.size or 1
    for name, value in (_ALONE | {"WORLD_SIZE": str(size)}).items():
        os.environ.setdefault(name, value)
    original("fake", store=FakeStore(), rank=0, world_size=size)
    patches.around(FullyShardedDataParallel, "__init__", _shard)
    pretend_builders(patches, fakes)


def _shard(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs | {"device_id": torch.device("cpu"), "sync_module_states": False})


def _new_group(original: Callable[..., Any], ranks: Any = None, *_: Any, **options: Any) -> Any:
    return original(ranks, group_desc=options.get("group_desc"))


def _wrap(
    original: Callable[..., None],
    own: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(own, module, None, None, *args, **kwargs)
