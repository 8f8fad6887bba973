"""Gloo's own ways, against `traincast bench` and real steps on the testbed."""

import pytest
from benchmarks.testbed.split.cases import SplitCase
from benchmarks.testbed.split.predict import workload_of

from traincast.calibration.timing import communicator
from traincast.config.settings import Settings
from traincast.engine.simulate import simulate, transfer_s
from traincast.network.topology import Topology
from traincast.strategies.build import build_program, place

LINK = {"transport": "tcp", "bandwidth": "1 Gbit/s", "latency": "0.7 ms"}  # the same logs' 16 KiB rows, for a hop
TOPOLOGY = Topology.model_validate({"node": {"devices": 1}, "network": {"shape": "switch", "link": LINK}})


@pytest.mark.parametrize(
    ("operation", "nodes", "measured_ms"),
    [
        ("all-reduce", 2, 38.6),
        ("reduce-scatter", 2, 37.9),
        ("all-gather", 2, 26.2),
        ("broadcast", 2, 35.2),
        ("all-reduce", 4, 59.6),
        ("reduce-scatter", 4, 56.2),
        ("all-gather", 4, 29.7),
        ("broadcast", 4, 78.1),
    ],
)
def test_a_collective_of_4_mib_takes_about_the_measured_time(operation, nodes, measured_ms):
    transfer = communicator(TOPOLOGY, nodes, 1, "gloo").collective(operation, 4 * 2**20)
    assert transfer_s(transfer)[0] * 1e3 == pytest.approx(measured_ms, rel=0.12)


@pytest.mark.parametrize(
    ("case", "measured_s"),
    [
        (SplitCase(2, 0.25, pp=2, microbatches=4), 2.97),
        (SplitCase(4, 0.25, pp=4, microbatches=6), 3.75),
        (SplitCase(4, 0.25, pp=4, microbatches=6, schedule="gpipe"), 3.30),
        (SplitCase(4, 0.25, exchange="all-to-all"), 2.04),
    ],
)
def test_ranks_that_send_to_each_other_at_once_take_about_the_measured_step(case, measured_s):
    link = {"transport": "tcp", "bandwidth": "0.25 Gbit/s"}
    topology = Topology.model_validate({"node": {"devices": 1}, "network": {"shape": "switch", "link": link}})
    settings = Settings(pp=case.pp, schedule=case.schedule, accumulation=case.microbatches, pp_overlap=False)
    job = place(workload_of(case), settings.model_copy(update={"overlap_slowdown": 1}), topology, case.nodes)
    assert simulate(build_program(job)).step_s == pytest.approx(measured_s, rel=0.04)
