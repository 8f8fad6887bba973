"""Warnings about settings that do less than they seem to, in all of a study's cases."""

from collections.abc import Sequence

from traincast.config.settings import ABOUT, Settings
from traincast.devices.catalogue import match_device
from traincast.predict.case import Case
from traincast.predict.cost import stale_prices
from traincast.strategies.build import extra_nodes


def caveats(cases: Sequence[Case]) -> list[str]:
    """All cases must run."""
    return list(
        dict.fromkeys(
            [
                *_idle_settings(cases),
                *_idle_faults(cases),
                *_idle_leaves(cases),
                *_idle_balance(cases),
                *_borrowed_nvlink(cases),
                *stale_prices(cases),
            ]
        )
    )


def _idle_settings(cases: Sequence[Case]) -> list[str]:
    """Return a warning for each setting that was given, and that applies to no case."""
    declared, lines = Settings.model_fields, []
    given = {key for case in cases for key, value in case.settings.stated.items() if value != declared[key].default}
    for key, about in ABOUT.items():
        if key not in given or not about.needs or any(about.applies(case.config) for case in cases):
            continue
        if about.values:
            used = " or ".join(sorted({str(getattr(case.config, about.needs)) for case in cases}))
            lines.append(f"{key} has no effect with {used}: it needs {about.needs} {' or '.join(about.values)}.")
        else:
            needed = "above 1" if declared[about.needs].default == 1 else "set"
            lines.append(f"{key} has no effect unless {about.needs} is {needed}.")
    return lines


def _idle_balance(cases: Sequence[Case]) -> list[str]:
    asked = [case for case in cases if case.settings.balance_work]
    if asked and all(len(case.job().parts) < 2 for case in asked):
        return ["balance_work has no effect unless the job's nodes are of several node_groups."]
    return []


def _idle_faults(cases: Sequence[Case]) -> list[str]:
    packed = [case for case in cases if case.topology.placement == "packed"]
    most = max((case.settings.nodes + extra_nodes(case.settings, case.settings.nodes) for case in packed), default=0)
    return [
        f"{key}: node {fault.node} has no effect: nodes count from 0, and the largest job ends at node {most - 1}."
        for topology in {id(case.topology): case.topology for case in packed}.values()
        for key, faults in (("slow_nodes", topology.slow_nodes), ("degraded_links", topology.degraded_links))
        for fault in faults
        if fault.node is not None and fault.node >= most
    ]


def _idle_leaves(cases: Sequence[Case]) -> list[str]:
    reached: dict[int, bool] = {}
    for case in cases:
        if leaves := [fault.leaf for fault in case.topology.degraded_links if fault.leaf is not None]:
            allocation = case.job().allocation
            used = set(allocation.cluster.fabric.leaf_of[[*allocation.nodes, *allocation.server_nodes]].tolist())
            reached |= {leaf: reached.get(leaf, False) or (leaf in used and len(used) > 1) for leaf in leaves}
    return [
        f"degraded_links: leaf {leaf} has no effect: no job sends over its uplinks. Leaves count from 0."
        for leaf, matters in reached.items()
        if not matters
    ]


def _borrowed_nvlink(cases: Sequence[Case]) -> list[str]:
    """A node that states bridges between its PCIe cards is believed."""
    lines = []
    for asked, node in {
        (case.settings.device, case.topology.node): None for case in cases if case.devices > case.settings.nodes
    }:
        device = match_device(asked or node.device or "")
        bridged = node.nvlinks or node.domain_devices < node.devices
        if device and not device.sxm and node.link and node.link.kind == "nvlink" and not bridged:
            joined = f"{device.name} does not come on an NVLink board, yet is simulated on {node.link.name or 'NVLink'}"
            lines.append(f"{joined}; set node.link, to pcie4 for example.")
    return lines
