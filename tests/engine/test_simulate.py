"""Streams, classes of ranks and shared links: against replays, hand-worked cases and invariants."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from reference import cases, training
from reference.agreement import SHAPES
from reference.cases import GB, MB, layers, program, step_s, topology
from reference.messages import fair_rates
from traincast.collectives.transfer import Bundle, Phase, Transfer
from traincast.devices.op import Op
from traincast.engine import link_scheduler
from traincast.engine.program import DEVICE, After, Program, RankClass, Task
from traincast.engine.scale_factors import ScaleFactors, slowest_of
from traincast.engine.simulate import simulate, simulate_together, transfer_s
from traincast.network.traffic import Flow, PointToPoint
from traincast.strategies.allocation import allocate
from traincast.workloads.from_trace.overheads import find_jitter
from traincast.workloads.workload import Exchange, Input

SWITCH = topology()
seeds = st.integers(0, 10**6)
STRATEGIES = [
    {"strategy": "ddp"},
    {"strategy": "ddp", "algorithm": "halving-doubling"},
    {"strategy": "horovod", "algorithm": "tree"},
    {"strategy": "parameter-server"},
    {"strategy": "byteps", "server_placement": "dedicated"},
    {"strategy": "fsdp", "shard_nodes": 1},
]


def random_job(seed, shape, settings):
    rng = np.random.default_rng(seed)
    nodes, node = int(rng.integers(2, 9)), [cases.ONE_DEVICE, cases.PCIE_SERVER, cases.NVSWITCH_PAIR][seed % 3]
    on = topology(node, {"placement": "random", "seed": seed}, **cases.random_network(rng, shape, 2 * nodes))
    workload = layers(rng.lognormal(rng.uniform(12, 19), 1, 5))
    return workload, program(workload, on, nodes, library="nccl", **settings)


def send(cluster, source, target, size):
    load = cluster.route([PointToPoint(np.array([source]), np.array([target]), (Flow(0, 0, 1.0),))])
    return Transfer("send-receive", size, "direct", (Phase(0.0, (Bundle(load, size),)),))


@given(seed=seeds)
def test_max_min_equals_progressive_filling(seed):
    rng = np.random.default_rng(seed)
    bundles, links = rng.integers(1, 30, 2)
    flows = rng.integers(1, 4, (bundles, links)) * (rng.random((bundles, links)) < 0.3) * 1.0
    capacity, max_rate = rng.integers(1, 6, links) * 1.0, rng.integers(1, 20, bundles) / 10
    expected = fair_rates(np.hstack([flows, np.eye(bundles)]), np.concatenate([capacity, max_rate]))
    assert link_scheduler.max_min(flows, capacity, max_rate) == pytest.approx(expected, rel=1e-7)


@given(seed=seeds, shape=st.sampled_from(SHAPES), settings=st.sampled_from(STRATEGIES))
def test_no_link_ever_carries_more_than_its_capacity(seed, shape, settings):
    """Every link of the cluster is watched, not only those that the engine kept as distinct."""
    planned, reshare, fullest = random_job(seed, shape, settings)[1], link_scheduler.LinkScheduler._reshare, []

    def watched(self):
        reshare(self)
        if not hasattr(self, "every_link"):
            cluster = self._loads[0].cluster
            self.every_link = cluster.links(self._loads, np.arange(cluster.size))
        carried = sum(running.rate * self.every_link.load[running.key[0]] for running in self._running)
        fullest.append((carried / self.every_link.capacity).max())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link_scheduler.LinkScheduler, "_reshare", watched)
        simulate(planned)
    assert 0 < max(fullest) <= 1 + 1e-6


@given(seed=seeds, shape=st.sampled_from(SHAPES), settings=st.sampled_from(STRATEGIES))
def test_a_step_is_never_shorter_than_its_compute_or_its_wire_time(seed, shape, settings):
    workload, planned = random_job(seed, shape, settings)
    bundles = [bundle for transfer in planned.transfers() for phase in transfer.phases for bundle in phase.bundles]
    cluster = bundles[0].load.cluster
    links = cluster.links([bundle.load for bundle in bundles], np.arange(cluster.size))
    wire_s = (np.array([bundle.bytes for bundle in bundles]) @ links.load / links.capacity).max()
    result = simulate(planned)
    assert result.step_s >= max(workload.compute_s, wire_s) * (1 - 1e-9)
    assert simulate_together([planned], steps=6)[0].step_s == pytest.approx(result.step_s, rel=1e-6)  # it was steady


@given(seed=seeds, shape=st.sampled_from(SHAPES))
def test_sharing_only_the_links_that_fill_changes_no_result(seed, shape):
    planned = random_job(seed, shape, {"strategy": "parameter-server"})[1]
    expected = simulate(planned).step_s
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link_scheduler, "MANY_LINKS", 0)
        assert simulate(planned).step_s == pytest.approx(expected, rel=1e-6)


def test_one_seed_gives_one_result():
    def seconds(seed):
        allocate.cache_clear()
        more = {"placement": "random", "seed": seed}
        on = topology(more=more, shape="leaf-spine", nodes_per_leaf=8, oversubscription=2, routing="ecmp", nodes=64)
        return step_s(layers([100 * MB] * 3), on, 32, algorithm="halving-doubling")

    first = [seconds(seed) for seed in range(4)]
    assert first == [seconds(seed) for seed in range(4)]
    assert len(set(first)) > 1


@pytest.mark.parametrize("device", ["v100", "cpu"])
def test_merged_tasks_give_the_step_of_running_operations_one_by_one(device):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        count, host_share = int(rng.integers(2, 60)), 0.0 if device == "cpu" else rng.uniform(0.2, 2)
        phases = np.sort(rng.integers(0, 3, count))
        ops = tuple(
            Op(
                "op",
                ("forward", "backward", "optimizer")[phase],
                "other",
                float(rng.exponential(1e-3)),
                float(rng.exponential(1e-3) * host_share),
                sync=bool(device != "cpu" and seed % 2 and rng.random() < 0.05),
            )
            for phase in phases
        )
        issued = int(rng.integers(count))
        exchange = Exchange("all-reduce", int(rng.integers(20 * MB)), issued, int(rng.integers(issued, count)) + 1)
        source = Input(float(rng.uniform(0, 2e-3) * count), int(rng.integers(3))) if seed % 3 else None
        workload = replace(layers([1]), device=device, ops=ops, gradients=(), exchanges=(exchange,), input=source)
        expected = training.replay(workload, collective_s=lambda exchange: exchange.bytes / GB)
        assert step_s(workload, SWITCH, 2) == pytest.approx(expected, rel=1e-6), seed


def test_waiting_for_input_hides_communication():
    workload = layers([100 * MB], batch=32)
    assert step_s(workload, SWITCH, 2) == pytest.approx(0.4)
    assert [step_s(workload, SWITCH, nodes, input_samples_per_s=64) for nodes in (1, 2)] == pytest.approx([0.5, 0.5])


def test_all_ranks_wait_for_a_slow_node_once_the_job_reaches_it():
    on, workload = topology(more={"slow_nodes": {"node": 2, "slowdown": 2}}), layers([30 * MB] * 4)
    assert step_s(workload, on, 2) == pytest.approx(0.3 + 0.03)
    assert step_s(workload, on, 4) == pytest.approx(0.6 + 0.03 * 2 * 3 / 4)


def test_one_degraded_link_slows_the_whole_ring():
    on = topology(more={"degraded_links": {"node": 5, "factor": 0.1}})
    assert step_s(layers([100 * MB]), on, 8) == pytest.approx(0.3 + 10 * 0.1 * 2 * 7 / 8)


@pytest.mark.parametrize("ranks", [2, 16, 512])
def test_the_jitter_of_two_traced_ranks_gives_the_slowest_of_many(ranks):
    """What ranks share in a step, and what one rank always has, must not count."""
    rng = np.random.default_rng(0)

    def own(*shape):
        return 1 + rng.gumbel(-np.euler_gamma, 1, shape) * 0.04

    traced = own(2, 5000) + rng.normal(0, 0.1, 5000) + [[-0.05], [0.05]]
    trace = SimpleNamespace(ranks=[SimpleNamespace(facts=SimpleNamespace(unprofiled_compute_s=row)) for row in traced])
    workload = layers([0], jitter=find_jitter(trace))
    assert step_s(workload, SWITCH, 1) == pytest.approx(0.3)
    assert step_s(workload, SWITCH, ranks) / 0.3 - 1 == pytest.approx(
        own(10_000, ranks).max(axis=1).mean() - 1, rel=0.06
    )


def test_conditions_scale_what_they_name():
    planned = program(layers([100 * MB], jitter=0.02), topology(link=cases.WIRE | {"latency": "5 ms"}), 2)
    result = simulate(planned, ScaleFactors(compute=2, network=0.5, latency=3, jitter=0))
    assert result.step_s == pytest.approx(2 * 0.3 + 0.1 / 0.5 + 3 * 2 * 0.005)
    assert simulate(planned, free=["dp"]).step_s == pytest.approx(0.3 * slowest_of(2, 0.02))


def test_a_link_is_shared_by_flows_and_not_by_collectives():
    """Three flows and one share a NIC, 3:1. The three end after 4 s; the one then has 1 GB left."""
    cluster = cases.cluster(5)
    load = cluster.route([PointToPoint(np.zeros(3, dtype=int), np.arange(1, 4), (Flow(0, 0, 1.0),))])
    three = Transfer("send-receive", GB, "direct", (Phase(0.0, (Bundle(load, GB),)),))
    assert transfer_s(three, send(cluster, 0, 4, 2 * GB)) == pytest.approx([4, 5])


def sender(name, transfer, compute_s):
    tasks = (Task("compute", "forward", compute_s), Task("send", "communication", transfer=transfer))
    return Program((RankClass(name, 1, {DEVICE: tasks}),))


def test_jobs_slow_each_other_only_where_they_share_a_link():
    cluster = cases.cluster(5)
    jobs = [sender("job", send(cluster, *ends, GB), 0.0) for ends in ((0, 1), (0, 2), (3, 4))]
    assert [result.step_s for result in simulate_together(jobs)] == pytest.approx([2, 2, 1])


def test_a_far_faster_job_is_not_run_for_as_long_as_the_slow_one():
    cluster = cases.cluster(4)
    slow, fast = simulate_together(
        [sender("a", send(cluster, 0, 1, 0), 1e3), sender("b", send(cluster, 2, 3, 0), 1e-6)], record=True
    )
    assert (slow.step_s, fast.step_s) == pytest.approx((1e3, 1e-6))
    assert len(fast.spans) < 1000


def test_a_program_can_hold_pipeline_stages():
    """GPipe: m micro-batches on p stages take (m + p - 1)(forward + backward), and each hop's transfer once a way."""
    stages, batches, forward_s, backward_s, hop_s = 4, 6, 0.01, 0.02, 0.001
    cluster = cases.cluster(stages)

    def stage(at):
        streams = {DEVICE: []}
        for name, seconds, way in (("forward", forward_s, 1), ("backward", backward_s, -1)):
            for batch in range(batches):
                key = f"{name} {batch}"
                after = (After(f"send {key}", owner=f"stage {at - way}"),) if 0 <= at - way < stages else ()
                streams[DEVICE].append(Task(key, name, seconds, after=after))
                if 0 <= at + way < stages:
                    transfer = send(cluster, at, at + way, hop_s * GB)
                    task = Task(f"send {key}", "communication", transfer=transfer, after=(After(key),))
                    streams.setdefault(name, []).append(task)
        return RankClass(f"stage {at}", 1, {name: tuple(tasks) for name, tasks in streams.items()})

    expected = (batches + stages - 1) * (forward_s + backward_s) + 2 * (stages - 1) * hop_s
    assert simulate(Program(tuple(map(stage, range(stages))))).step_s == pytest.approx(expected)
