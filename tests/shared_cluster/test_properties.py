from collections import defaultdict
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shared_cluster.toys import LINK, experiment, training
from traincast.network.cluster import Cluster
from traincast.network.topology import Topology
from traincast.studies.shared_cluster import contention
from traincast.studies.shared_cluster.allocation import run_allocation
from traincast.studies.shared_cluster.curves import LearningCurve
from traincast.studies.shared_cluster.device_sets import DevicePool, DeviceSet, sizes_between
from traincast.studies.shared_cluster.policies import POLICIES
from traincast.studies.shared_cluster.request import JobRequest
from traincast.studies.shared_cluster.scheduler import SchedulerRules, schedule
from traincast.studies.shared_cluster.speeds import SpeedCache
from traincast.studies.sweeps.scaling import run_scaling
from traincast.workers import Options


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("studies")


def cluster_of(nodes, per_node, placement="packed"):
    network = {"shape": "leaf-spine", "link": LINK, "nodes_per_leaf": 2}
    topology = {"node": {"devices": per_node, "link": "pcie4"}, "network": network, "placement": placement}
    return Cluster(Topology.model_validate(topology), nodes)


@st.composite
def queues(draw):
    nodes, per_node = draw(st.integers(1, 5)), draw(st.sampled_from([1, 4, 6, 8]))
    sizes, requests = sizes_between(1, nodes * per_node, per_node), []
    for arrival_s in sorted(draw(st.lists(st.integers(0, 200), min_size=1, max_size=14))):
        least, most = sorted(draw(st.tuples(st.sampled_from(sizes), st.sampled_from(sizes))))
        rates = {size: size**0.8 for size in sizes if least <= size <= most}
        values = np.array([0, *draw(st.lists(st.floats(0, 1), min_size=3, max_size=3))])
        samples = np.arange(4.0) * draw(st.integers(1, 300))
        targets = sorted(draw(st.tuples(st.floats(0.1, 1), st.floats(0.1, 1))))
        requests.append(
            JobRequest("job", arrival_s, None, rates, LearningCurve("", "", samples, values, 1, samples[-1]), *targets)
        )
    return cluster_of(nodes, per_node, draw(st.sampled_from(["packed", "spread", "random"]))), requests


@settings(max_examples=120)
@given(queues(), st.sampled_from([0, 7]), st.sampled_from([0, 0.5]))
def test_no_device_is_given_twice_no_job_starves_and_no_work_is_lost(queue, resize_cost_s, floor):
    cluster, requests = queue
    exist = set(product(range(cluster.size), range(cluster.topology.node.devices)))

    def speeds(device_sets):
        return {job: requests[job].rates[device_set.size] for job, device_set in device_sets.items()}

    for policy in POLICIES.values():
        histories = schedule(requests, policy, cluster, speeds, SchedulerRules(resize_cost_s, floor))
        held, cleared_s = defaultdict(list), 0.0
        for request, history in zip(requests, histories, strict=True):
            segments = history.segments
            for segment in segments:
                assert segment.device_set.size in request.rates
                for device in product(*segment.device_set):
                    held[device].append((segment.start_s, segment.end_s))
            # It waits for none but earlier jobs, and once started it always holds devices.
            assert request.arrival_s <= segments[0].start_s <= max(request.arrival_s, cleared_s)
            assert [one.end_s for one in segments] == [*(one.start_s for one in segments[1:]), history.end_s]
            slowest_s = request.samples / request.rates[request.smallest] + history.resizes * resize_cost_s
            assert history.end_s - segments[0].start_s <= slowest_s * (1 + 1e-9)
            done = sum((one.end_s - one.start_s) * one.samples_per_s for one in segments)
            assert done == pytest.approx(request.samples)
            assert (history.acceptable_s is None) == (request.curve.values.max() < request.acceptable)
            cleared_s = max(cleared_s, history.end_s)
        assert held.keys() <= exist
        assert all(one[1] <= other[0] for spans in held.values() for one, other in pairwise(sorted(spans)))


@pytest.mark.parametrize("policy", POLICIES)
def test_an_endless_stream_of_small_jobs_does_not_hold_a_large_one_back(policy):
    curve = LearningCurve("", "", np.array([0.0, 10]), np.array([0.0, 1]), 1, 10)
    large = JobRequest("large", 1, None, {4: 1.0}, curve, 0.5, 1)
    small = [JobRequest("small", 5 * at, None, {1: 1.0}, curve, 0.5, 1) for at in range(100)]
    requests, cluster = [small[0], large, *small[1:]], cluster_of(4, 1)
    histories = schedule(
        requests, POLICIES[policy], cluster, lambda device_sets: dict.fromkeys(device_sets, 1.0), SchedulerRules()
    )
    assert histories[1].end_s == pytest.approx(10 + 10)


def test_a_small_job_is_moved_to_free_a_whole_node_and_no_other_is():
    pool = DevicePool(cluster_of(2, 4))
    pool.arrange({0: 2, 1: 2, 2: 1})
    assert pool.arrange({0: 2, 2: 1, 3: 4}) == {1, 2, 3}
    assert pool.device_sets == {0: DeviceSet((0,), (0, 1)), 2: DeviceSet((0,), (2,)), 3: DeviceSet((1,), (0, 1, 2, 3))}


@settings(max_examples=8)
@given(
    st.sampled_from(["resnet50", "vgg16"]),
    st.sampled_from(["ddp", "horovod", "parameter-server"]),
    st.sampled_from([(1, 2), (1, 8), (3, 8), (5, 8)]),
    st.sampled_from(["packed", "spread", "random"]),
)
def test_one_job_alone_equals_its_scaling_study(folder, workload, strategy, size, placement):
    network = {"shape": "leaf-spine", "nodes_per_leaf": 4, "oversubscription": 4, "nodes": 11}
    topology = {
        "extends": "aws-p3",
        "network": network,
        "placement": placement,
        "slow_nodes": {"node": 2, "slowdown": 1.5},
    }
    job = training("a", 7, workload=workload, strategy=strategy, devices=size[0] * size[1], library="nccl")
    ours = run_allocation(experiment(folder, topology=topology, jobs=[job])).table()
    sweep = {"nodes": size[0], "devices_per_node": size[1], "strategy": strategy}
    scaling = experiment(folder, topology=topology, workloads=workload, samples=4000, sweep=sweep)
    scaling.data.pop("defaults")
    theirs = run_scaling(scaling, Options(workers=1))[1].table
    for bound in ("", "low_", "high_"):
        assert list(ours[f"{bound}final_s"]) == pytest.approx([theirs[f"{bound}train_s"][0]] * len(POLICIES), rel=1e-9)


@pytest.mark.parametrize(
    "network",
    [
        {"shape": "fat-tree", "leaves_per_pod": 2, "core_oversubscription": 2},
        {"shape": "leaf-spine", "routing": "ecmp"},
    ],
)
def test_remembered_situations_give_the_speeds_of_fresh_simulations(folder, network, monkeypatch):
    monkeypatch.setattr(contention, "NEGLIGIBLE_DELAY", 1e-12)
    network = network | {"link": LINK, "nodes_per_leaf": 2, "oversubscription": 2}
    jobs = [training(name, workload="loud.json", devices=2) for name in "abc"]
    study = run_allocation(experiment(folder, topology={"network": network}, nodes=8, jobs=jobs, intervals=False))
    remembering, random, seen = SpeedCache(study.requests, study.cluster, True), np.random.default_rng(0), set()
    for _ in range(40):
        device_sets = {
            job: DeviceSet(tuple(nodes), (0,))
            for job, nodes in enumerate(random.permutation(8)[:6].reshape(3, 2).tolist())
        }
        tenants = [
            SpeedCache(study.requests, study.cluster, False)._new_tenant(study.requests[job], device_set)
            for job, device_set in device_sets.items()
        ]
        alone, rates = [200 / tenant.alone_s for tenant in tenants], remembering(device_sets)
        links = contention.contested(np.array([tenant.peak for tenant in tenants]), study.cluster.fabric.capacity)
        assert rates == pytest.approx(SpeedCache(study.requests, study.cluster, True)(device_sets))
        assert all(rates[job] == pytest.approx(alone[job]) for job in device_sets if not links[job].any())
        seen |= {rates[job] < 0.99 * alone[job] for job in device_sets}
    assert seen == {True, False}


def test_only_links_whose_overload_is_rare_or_slight_go_unsimulated():
    # Two jobs of peak 1 on each link. Both send a share d of the time, so the delay is d * d * (2 / capacity - 1).
    duty, capacity = np.array([0.5, 0.05, 0.5, 0.5]), np.array([1, 1, 1.99, 2])
    assert (
        contention.costly(np.ones((2, 4)), np.array([duty, duty]), capacity).tolist()
        == [[True, False, False, False]] * 2
    )
