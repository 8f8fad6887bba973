"""A planned step as Chakra execution traces, one for each rank, for ASTRA-sim and other simulators.

Device work and collectives become nodes, with the times that they took in a simulated steady step. Where one then
waited for the host or for input, a CPU node of that length comes before it. Parameter servers are left out: Chakra
would need each of their messages.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import cast

from traincast.collectives.mesh import Stride
from traincast.devices.catalogue import match_device
from traincast.engine.program import DEVICE, HOST, INPUT, RankClass, Task
from traincast.engine.simulate import Result
from traincast.errors import InputError
from traincast.strategies.build import class_name, strategy_of
from traincast.strategies.copies import UNKNOWN_GPU_BANDWIDTH
from traincast.strategies.job import Job
from traincast.strategies.stage import stage_name
from traincast.traces.chakra_file import Attributes, ChakraNode, encode
from traincast.traces.trace import Operation

MAX_RANKS = 65_536  # a file each
MAX_NODES_WRITTEN = 5_000_000  # in all files that differ
GROUPS_FILE = "groups.json"  # ASTRA-sim's --comm-group-configuration

_IDS_PER_TASK = 3  # its own node, a wait before it, and a receive that goes with it

Times = Mapping[tuple[str, str], tuple[float, float]]  # by class and task: its start and end within the step
Graph = list[tuple[ChakraNode, Task | None]]


def check(job: Job) -> None:
    """Raise InputError if the job cannot be written."""
    if job.config.offload != "none":
        raise InputError("offload: Chakra has no node for a copy to the host")
    if len(job.parts) > 1 or job.config.sync_every:
        raise InputError("export: a job on several node groups, or under local-sgd, cannot be written as one step")
    if not strategy_of(job).uses_collectives:
        raise InputError(f"export: {job.config.strategy} has no collectives to write; use ddp, horovod or fsdp")
    if job.ranks > MAX_RANKS:
        raise InputError(f"export: {job.ranks:,} ranks are more than the limit of {MAX_RANKS:,} files")
    if any(one.operation == "send-receive" and one.axis == "world" for one in job.workload.exchanges):
        raise InputError("export: the job has a send-receive, whose peers are not known; Chakra needs them")
    nodes = 2 * job.ranks * job.pipeline.microbatches * (len(job.workload.exchanges) // job.mesh.pp + 2)
    if job.mesh.dp < job.ranks and nodes > MAX_NODES_WRITTEN:
        cause = f"the files would hold about {nodes:,} nodes, past the limit of {MAX_NODES_WRITTEN:,}"
        raise InputError(f"export: {cause}; use fewer GPUs or a smaller global batch")


def chakra_files(job: Job, result: Result, prefix: str) -> dict[str, bytes]:
    """Return each file's name and content, given the spans of a step in which nothing is folded."""
    program, times = result.program, _times(result)
    sends = [task for task, _, _ in program.traffic if task.transfer and task.transfer.operation == "send-receive"]
    tags = {key: tag for tag, key in enumerate(dict.fromkeys(task.key for task in sends))}
    graphs = {each.name: _graph(job, each, result, times) for each in program.classes}
    strides = {task.group for task, _, _ in program.traffic if task.group and task.group.size < job.ranks}
    names: dict[range, str] = {}
    for stride in sorted(strides, key=lambda one: (one.step, one.size)):
        for rank in range(job.ranks):
            names.setdefault(stride.members(rank), str(1 + len(names)))
    metadata: Attributes = {"world_size": job.ranks, "steps": 1, "simulated": True, "device": job.workload.device}
    files, contents = {}, {}
    for rank in range(job.ranks):
        owner, groups = _owner(job, rank), {stride: names[stride.members(rank)] for stride in strides}
        if (key := (owner, rank if tags else None, *groups.values())) not in contents:
            nodes = (_addressed(job, rank, node, task, groups, tags) for node, task in graphs[owner])
            contents[key] = encode(metadata, nodes)
        files[f"{prefix}.{rank}.et"] = contents[key]
    if names:
        files[GROUPS_FILE] = json.dumps({name: list(ranks) for ranks, name in names.items()}).encode()
    return files


def _times(result: Result) -> Times:
    last = min(result.last_step(owner)[0] for owner in result.step_ends)
    starts = {owner: ends[last - 1] if last else 0.0 for owner, ends in result.step_ends.items()}
    return {
        (span.owner, span.task.key): (span.start_s - starts[span.owner], span.end_s - starts[span.owner])
        for span in result.spans
        if span.step == last
    }


def _owner(job: Job, rank: int) -> str:
    if job.pipeline.stages > 1:
        return stage_name(rank // job.mesh.stage_ranks)
    return class_name(float(job.slowdowns[rank // job.allocation.per_node]))


def _addressed(
    job: Job, rank: int, node: ChakraNode, task: Task | None, groups: Mapping[Stride, str], tags: Mapping[str, int]
) -> ChakraNode:
    """Return a transfer's node with its input's size, and its group or its two ends."""
    if not (task and task.transfer and node.operation):
        return node
    attributes, size = dict(node.attributes), task.transfer.bytes
    if node.operation == "send-receive":
        if task.group:
            members = task.group.members(rank)
            peer = members[(members.index(rank) + (-1 if node.receives else 1)) % len(members)]
        else:
            peer = job.mesh.stage(int(attributes.pop("peer_stage")))[rank % job.mesh.stage_ranks]
        source, target = (peer, rank) if node.receives else (rank, peer)
        attributes |= {"comm_src": source, "comm_dst": target, "comm_tag": tags[task.key]}
    elif task.group:
        if task.group in groups:
            attributes["pg_name"] = groups[task.group]
        attributes["pg_size"] = task.group.size
        size /= task.group.size if node.operation == "all-gather" else 1
    return replace(node, attributes=attributes | {"comm_size": round(size)})


def _graph(job: Job, rank_class: RankClass, result: Result, times: Times) -> Graph:
    owner = rank_class.name
    streams = {name: tasks for name, tasks in rank_class.streams.items() if name not in (HOST, INPUT)}
    received = list(_received(owner, result))
    keys = [(owner, task.key) for tasks in streams.values() for task in tasks]
    keys += [(sender, task.key) for sender, _, task in received]
    ids = {key: _IDS_PER_TASK * (place + 1) for place, key in enumerate(keys)}
    ends_us = {ids[key]: round(times[key][1] * 1e6) for key in keys}
    graph: Graph = []
    for sender, stage, task in received:
        place = {"is_cpu_op": False, "stream": len(streams) + len(graph), "peer_stage": stage}
        own = ids[sender, task.key]
        graph.append(
            (
                ChakraNode(own, f"receive: {task.key}", max(0, ends_us[own]), (), "send-receive", place, receives=True),
                task,
            )
        )
    for lane, (stream, tasks) in enumerate(streams.items()):
        for before, task in zip([None, *tasks], tasks, strict=False):
            needs = [(one.owner or owner, one.key) for one in task.after if not one.steps_back and not one.started]
            needs += [(owner, before.key)] if before else []
            after = tuple(dict.fromkeys(ids[key] for key in needs if key in ids))
            ready_us, own = max((ends_us[key] for key in after), default=0), ids[owner, task.key]
            start_us = max(ready_us, round(times[owner, task.key][0] * 1e6))
            if start_us > ready_us:
                waiting = {"is_cpu_op": True, "tid": lane}
                graph.append(
                    (ChakraNode(own - 1, "wait for host or input", start_us - ready_us, after, None, waiting), None)
                )
                after = (own - 1,)
            sends = stream != DEVICE and task.transfer and task.transfer.phases
            operation = cast(Operation, task.transfer.operation) if sends and task.transfer else None
            known = {"is_cpu_op": False, "stream": lane, **(_peer(task) if operation else _work(job, task))}
            node = ChakraNode(own, task.key, max(0, ends_us[own] - start_us), after, operation, known)
            graph.append((node, task))
            if operation == "send-receive" and task.group:  # round a ring, each rank also receives
                graph[-1:] = [(replace(node, id=own - 2), task), (replace(node, receives=True), task)]
    return graph


def _received(owner: str, result: Result) -> Iterator[tuple[str, int, Task]]:
    """Yield the sends of other pipeline stages to this one, each with its sender's name and number."""
    for stage, sender in enumerate(result.program.classes):
        for task in (task for tasks in sender.streams.values() for task in tasks):
            if (
                task.to_stage is not None
                and stage_name(task.to_stage) == owner
                and task.transfer
                and task.transfer.phases
            ):
                yield sender.name, stage, task


def _peer(task: Task) -> Attributes:
    return {} if task.to_stage is None else {"peer_stage": task.to_stage}


def _work(job: Job, task: Task) -> Attributes:
    """Return the FLOPs and bytes that ASTRA-sim's roofline mode needs; unknown work is taken to stream memory."""
    ops, device = job.workload.ops[task.ops.start : task.ops.stop], match_device(job.workload.device)
    bandwidth = device.memory_bandwidth if device else UNKNOWN_GPU_BANDWIDTH
    traffic = sum(op.seconds * bandwidth if op.bytes is None else op.bytes + op.fixed_bytes for op in ops)
    traffic = traffic if ops else task.seconds * bandwidth
    return {"num_ops": max(1, round(sum(op.flops or 0 for op in ops))), "tensor_size": max(1, round(traffic))}
