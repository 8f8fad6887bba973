"""The engine beside SimGrid, and beside the per-message simulator in tests/reference."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from reference import agreement, cases, schedules
from reference.cases import GB
from reference.messages import Network
from traincast.collectives.transfer import Bundle, Phase, Transfer
from traincast.engine.simulate import transfer_s
from traincast.network.traffic import Flow, PointToPoint

SYSTEM_PYTHON = "/usr/bin/python3"
CLOSE = 0.05
# The worst error, and how many results are off by more than CLOSE. benchmarks/README.md gives the causes.
KNOWN_MISSES = {
    "tree": (0.08, 2),
    "halving-doubling": (0.08, 2),
    "ring beside tree": (0.08, 1),
    "tree beside tree": (0.07, 2),
    "tree beside all-to-all": (0.17, 6),
    "ring beside halving-doubling": (0.44, 9),
    "tree beside halving-doubling": (0.26, 8),
    "all-to-all beside halving-doubling": (0.25, 7),
    "halving-doubling beside halving-doubling": (0.26, 8),
    "asynchronous servers": (0.06, 1),
}


def worst(errors):
    return max(map(abs, errors))


@pytest.fixture(scope="module")
def simgrid():
    probe = [SYSTEM_PYTHON, "-c", "import simgrid"]
    if not Path(SYSTEM_PYTHON).exists() or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("SimGrid is not installed: apt-get install python3-simgrid")

    def ends_s(case):
        command = [SYSTEM_PYTHON, Path(agreement.__file__).with_name("simgrid_flows.py")]
        done = subprocess.run(command, input=json.dumps(case), capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return ends_s


@pytest.mark.parametrize("seed", range(10))
def test_link_sharing_agrees_with_simgrid(simgrid, seed):
    """The links of each flow are worked out here, so routing is checked too. A bundle is up to four equal flows."""
    rng = np.random.default_rng(seed)
    count, leaf, thinning = int(rng.integers(6, 25)), int(rng.integers(2, 5)), float(rng.uniform(1, 6))
    factors = rng.uniform(0.2, 1, count).round(3).tolist()
    faults = {"degraded_links": [{"node": node, "factor": factor} for node, factor in enumerate(factors)]}
    cluster = cases.cluster(count, more=faults, shape="leaf-spine", nodes_per_leaf=leaf, oversubscription=thinning)
    links = {f"{way}{node}": factors[node] * GB for node in range(count) for way in ("out", "in")}
    links |= {f"{way}{at}": leaf * GB / thinning for at in range(count) for way in ("up", "down")}
    flows, transfers, firsts = [], [], []
    for start_s in sorted([0.0] * 10 + rng.uniform(0, 8, 30).tolist()):
        source, target = rng.choice(count, 2, replace=False).tolist()
        size, copies = int(rng.integers(GB // 10, 2 * GB)), int(rng.integers(1, 5))
        trunk = [f"up{source // leaf}", f"down{target // leaf}"] if source // leaf != target // leaf else []
        firsts.append(len(flows))
        flows += [{"links": [f"out{source}", *trunk, f"in{target}"], "bytes": size, "start_s": start_s}] * copies
        load = cluster.route(
            [PointToPoint(np.array([source] * copies), np.array([target] * copies), (Flow(0, 0, 1.0),))]
        )
        transfers.append(Transfer("send", size, "direct", (Phase(start_s, (Bundle(load, size),)),)))
    theirs = simgrid({"links": links, "flows": flows})
    assert transfer_s(*transfers) == pytest.approx([theirs[at] for at in firsts], rel=1e-6)


def test_the_reference_gives_shares_worked_by_hand():
    """Two flows share node 0's NIC at 0.5 GB/s until the shorter ends; then the longer has it alone."""
    net = Network(cases.cluster(3))
    short, long = net.send((0, 0), (1, 0), GB), net.send((0, 0), (2, 0), 3 * GB)
    later = net.send((1, 0), (0, 0), GB, [short], latency_s=0.25)
    assert net.run() == pytest.approx(4)
    assert [short.end_s, long.end_s, later.end_s] == pytest.approx([2, 4, 3.25])


@pytest.mark.parametrize("size", [1_000, GB])
def test_a_ring_pays_the_latency_of_each_message(size):
    cluster = cases.cluster(7, link=cases.WIRE | {"latency": "40 us"})
    net = Network(cluster)
    schedules.ring_all_reduce(net, range(7), [0], size, latency_s=40e-6)
    assert cases.collective_s(cluster, range(7), size) == pytest.approx(net.run(), rel=1e-9)


@pytest.mark.parametrize("name", [name for name in agreement.KINDS if name != "asynchronous partitioned servers"])
def test_every_case_is_within_the_documented_error(name):
    """The kind that is left out takes the reference minutes."""
    errors = agreement.KINDS[name].errors()
    bound, misses = KNOWN_MISSES.get(name, (CLOSE, 0))
    assert errors.max() < bound
    assert (errors > CLOSE).sum() <= misses


@pytest.mark.parametrize("name", ["ring", "tree", "hierarchical", "halving-doubling", "sharp", "all-to-all"])
def test_64_ranks_agree_with_the_reference(name):
    pipelined = name in ("tree", "sharp")  # these send hundreds of messages for each link of each channel
    count, node = (64, cases.ONE_DEVICE) if pipelined else (16, cases.NVSWITCH_FOUR | {"nics": 2})
    cluster = cases.cluster(count, node, shape="leaf-spine", nodes_per_leaf=4, oversubscription=4, sharp=True)
    assert worst(agreement.together(cluster, (name, list(range(count)), agreement.SIZE))) < CLOSE


@pytest.mark.parametrize("name", ["ring", "hierarchical", "halving-doubling", "all-to-all"])
def test_a_cube_mesh_agrees_with_the_reference(name):
    cluster = cases.cluster(2, cases.DGX1, link=agreement.FAST_WIRE)
    assert worst(agreement.together(cluster, (name, [0, 1], agreement.SIZE))) < CLOSE


@pytest.mark.parametrize("seed", range(4))
def test_parameter_servers_of_workers_with_several_devices_agree_with_the_reference(seed):
    assert worst(agreement.servers(seed, node=cases.NVSWITCH_FOUR | {"nics": 1}, workers=4)) < CLOSE


@pytest.mark.parametrize(("seed", "workers", "count"), [(0, 64, 4), (1, 64, 4), (5, 24, 20)])
def test_many_workers_and_more_servers_than_are_kept_apart_agree_with_the_reference(seed, workers, count):
    assert worst(agreement.servers(seed, workers=workers, count=count)) < CLOSE


def test_an_asynchronous_worker_that_hosts_the_only_server_runs_many_times_faster_in_both():
    assert worst(agreement.servers(3, synchronous=False, dedicated=False)) < CLOSE
