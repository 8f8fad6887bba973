"""A job's ranks as a mesh, and each of its axes as the groups that run a collective side by side.

Ranks fill nodes in Megatron's order: tensor-parallel neighbours first, then context, data and pipeline. Expert layers
divide the same ranks of a stage again: by their own tensor size, then by expert, then by data.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from traincast.collectives.group import Group
from traincast.devices.op import Axis
from traincast.network.traffic import Ints


class Stride(NamedTuple):
    """Groups of `size` ranks that are `step` ranks apart."""

    size: int
    step: int = 1

    def split(self, inner: int) -> tuple["Stride", "Stride"]:
        """Return each run of `inner` members of a group, and the members of like position in those runs."""
        return Stride(inner, self.step), Stride(self.size // inner, self.step * inner)

    def members(self, rank: int) -> range:
        first = rank - rank // self.step % self.size * self.step
        return range(first, first + self.size * self.step, self.step)

    def tiles(self, per_node: int) -> bool:
        """Tell whether every group has the same number of ranks on each of its nodes."""
        return all(max(length, per_node) % min(length, per_node) == 0 for length in (self.step, self.size * self.step))


@dataclass(frozen=True)
class Mesh:
    ranks: int
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    expert_tp: int = 1
    islands: int = 1  # under local SGD, the runs of a stage's replicas that each synchronise only among themselves

    @property
    def stage_ranks(self) -> int:
        return self.ranks // self.pp

    @property
    def dp(self) -> int:
        """Replicas of the model, each with samples of its own."""
        return self.stage_ranks // (self.tp * self.cp)

    @property
    def splits(self) -> str:
        """The axes that split the model, as `tp 4, pp 2`; empty under data parallelism alone."""
        return ", ".join(f"{axis} {size}" for axis in ("tp", "cp", "pp", "ep") if (size := getattr(self, axis)) > 1)

    def stage(self, stage: int | None) -> range:
        """Return the ranks of a pipeline stage, or of all."""
        return range(self.ranks) if stage is None else range(stage * self.stage_ranks, (stage + 1) * self.stage_ranks)

    def stride(self, axis: Axis) -> Stride:
        experts = self.expert_tp * self.ep
        size, step = {
            "world": (self.ranks, 1),
            "tp": (self.tp, 1),
            "cp": (self.cp, self.tp),
            "dp": (self.stage_ranks // self.islands // self.tp, self.tp),
            "pp": (self.pp, self.stage_ranks),
            "expert_tp": (self.expert_tp, 1),
            "ep": (self.ep, self.expert_tp),
            "expert_dp": (self.stage_ranks // self.islands // experts, experts),
        }[axis]
        return Stride(size, step)


def group_of(nodes: Ints, per_node: int, ranks: range, stride: Stride) -> Group:
    """Return the groups among `ranks`. One that straddles nodes unevenly is taken to be as wide on all of them."""
    size, step = stride
    used = nodes[ranks.start // per_node : (ranks.stop - 1) // per_node + 1]
    devices = _devices(per_node, ranks)
    if size == 1:
        return Group(used[:, None], tuple((device,) for device in devices))
    if len(used) == 1 or per_node % (size * step) == 0:
        sets = (devices[at : at + size * step : step] for at in range(len(devices)) if at // step % size == 0)
        return Group(used[:, None], tuple(map(tuple, sets)))
    if stride.tiles(per_node):
        apart, count = max(1, step // per_node), min(size, size * step // per_node)
        rows = used.reshape(-1, count, apart).transpose(0, 2, 1).reshape(-1, count)
    else:
        rows = nodes[_widest_rows(per_node, ranks, stride)]
    together = max(1, min(len(devices) // step, round(size / rows.shape[1])))
    sets = (devices[at::step][:together] for at in range(min(step, len(devices))))
    return Group(rows, tuple(map(tuple, sets)))


def neighbours(nodes: Ints, per_node: int, senders: range, receivers: range) -> Group:
    """Return the pairs in which each of `senders` sends to the matching one of `receivers`."""
    sources, targets = np.array(senders), np.array(receivers)
    crosses = sources // per_node != targets // per_node
    if not crosses.any():
        pairs = zip((sources % per_node).tolist(), (targets % per_node).tolist(), strict=True)
        return Group(nodes[np.unique(sources // per_node), None], tuple(dict.fromkeys(pairs)), one_way=True)
    sources, targets = sources[crosses], targets[crosses]
    first = np.unique(sources // per_node, return_index=True)[1]
    rows = np.stack([sources[first], targets[first]], axis=1) // per_node
    return Group(nodes[rows], tuple((device,) for device in np.unique(sources % per_node).tolist()), one_way=True)


def _devices(per_node: int, ranks: range) -> range:
    first = ranks.start % per_node
    return range(first, first + len(ranks)) if first + len(ranks) <= per_node else range(per_node)


def _widest_rows(per_node: int, ranks: range, stride: Stride) -> Ints:
    """Return the positions of the nodes of the groups that span most nodes, no two groups beginning on one node."""
    members = np.array(ranks).reshape(-1, *stride).transpose(0, 2, 1).reshape(-1, stride.size) // per_node
    is_new = np.diff(members, prepend=-1) != 0
    widest = is_new.sum(axis=1) == is_new.sum(axis=1).max()
    rows = members[widest][is_new[widest]].reshape(int(widest.sum()), -1)
    distinct: Ints = rows[np.unique(rows[:, 0], return_index=True)[1]]
    return distinct
