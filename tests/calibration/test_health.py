"""The verdict on a cluster's health, and that a fit is no worse, and no surer, than it should be."""

import json
import re
from dataclasses import replace
from pathlib import Path
from statistics import median

import pytest
from typer.testing import CliRunner

from calibration.benchmark_logs import SIZES, nccl_log
from calibration.published import CLUSTERS, published
from traincast.calibration.evidence import Evidence, RunSetup, SizeSweep
from traincast.calibration.fit_topology import calibrate, calibrate_logs
from traincast.calibration.spread import calibrated_spread
from traincast.calibration.timing import predict
from traincast.cli.main import app
from traincast.network.load import load_topology

LOGS = Path(__file__).parent / "logs"
A100, DGX = "NVIDIA A100-SXM4-40GB", load_topology("dgx-a100")
LARGE = SIZES[-3:]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def healthy(nodes, sizes=LARGE, slowdown=1.0, name="", **setup):
    """A run as the data sheet has it, or `slowdown` times as long."""
    sweep = SizeSweep(name or f"n{nodes}", "nccl", "all-reduce", tuple((size, 1) for size in sizes), 8 * nodes, 8, A100)
    times = tuple((size, slowdown * seconds) for size, seconds in zip(sizes, predict(DGX, sweep), strict=True))
    return replace(sweep, times=times, setup=RunSetup(**setup))


def test_runs_at_the_data_sheets_speed_give_no_finding():
    assert calibrate(Evidence((healthy(1), healthy(2), healthy(8, slowdown=1.1))), DGX).findings() == []


@pytest.mark.parametrize(
    ("sick", "words"),
    [
        (healthy(4, slowdown=2, name="sick"), "4 nodes are slower than 8.*bad placement"),
        (healthy(8, slowdown=2, name="sick", nics=4), "Slower than another run.*missing NIC, since NCCL used 4 of 8"),
        (healthy(8, slowdown=2, name="sick", gpu_direct=False), "no GPUDirect RDMA"),
        (healthy(32, slowdown=20, name="sick"), "32 nodes are far slower than 8.*fall-back to TCP sockets"),
        (healthy(1, slowdown=9, name="sick", peer_to_peer=False), "no peer-to-peer"),
    ],
)
def test_a_sick_run_is_named_with_its_likely_cause_and_changes_nothing(sick, words):
    well = (healthy(1), healthy(8, nics=8))
    fit = calibrate(Evidence((*well, sick)), DGX)
    ((log, problem),) = [finding.values() for finding in fit.findings()]
    assert log == "sick"
    assert re.search(f"{words}.*Left out", problem)
    assert fit.topology == calibrate(Evidence(well), DGX).topology


def test_a_cluster_that_is_slow_throughout_is_reported_and_fitted_as_it_is():
    slow = healthy(4, slowdown=3)
    fit = calibrate(Evidence((slow,)), DGX)
    assert "of their rate (8 x infiniband-hdr)" in fit.findings()[0]["problem"]
    assert predict(fit.topology, slow)[-1] == pytest.approx(slow.times[-1][1], rel=0.1)


def test_bandwidth_that_collapses_on_large_messages_is_reported():
    sweep = healthy(4)
    congested = replace(sweep, times=(*sweep.times[:-1], (LARGE[-1], 4 * sweep.times[-1][1])))
    assert "congestion" in calibrate(Evidence((congested,))).findings()[0]["problem"]


def test_a_host_with_fewer_rdma_ports_is_named(tmp_path):
    ports = {"a": 2, "b": 1, "c": 2}
    listed = {host: " ".join(f"[{at}]mlx5_{at}:1/IB" for at in range(count)) for host, count in ports.items()}
    said = "".join(f"{host}:1:2 [0] NCCL INFO NET/IB : Using {nics}\n" for host, nics in listed.items())
    (tmp_path / "run.log").write_text(said + nccl_log([(2**26, 4e-3)], 3, 1, device=A100))
    assert "1 RDMA port on b, and 2 on the rest" in calibrate_logs([tmp_path]).findings()[0]["problem"]


def test_a_fall_back_to_sockets_is_named_and_does_not_set_the_nics(tmp_path):
    answer = json.loads(
        run("calibrate", LOGS / "healthy_2.log", LOGS / "fallback_8.log", "-o", tmp_path / "t.yaml", "--json")
    )
    assert set(answer) == {"figures", "findings"}
    assert [Path(finding["log"]).name for finding in answer["findings"]] == ["fallback_8.log"]
    assert "fell back to TCP sockets" in answer["findings"][0]["problem"]
    fitted = load_topology(str(tmp_path / "t.yaml"))
    link = fitted.network.link
    assert link.transport == "rdma"
    assert fitted.node.nics * link.bandwidth * link.payload_share >= 36e9


def test_sockets_on_a_data_sheet_with_rdma_are_reported_and_fitted_as_tcp():
    fit = calibrate_logs([LOGS / "fallback_8.log"], DGX)
    assert "fell back to TCP sockets" in fit.findings()[0]["problem"]
    assert fit.topology.network.link.transport == "tcp"
    assert fit.curves[0].after[-1] == pytest.approx(fit.curves[0].sweep.times[-1][1], rel=0.05)


def test_nvlink_that_spans_nodes_is_not_taken_for_nics():
    fit = calibrate_logs([LOGS / "nvl72.log"])
    node = fit.topology.node
    assert any("NVLink spans the nodes" in note for note in fit.topology.notes)
    assert (node.device, node.nvlink_domain, fit.topology.calibration.measured) == ("gb200", 72, ("node",))
    assert node.link.bandwidth <= 900e9
    assert fit.topology.network.link.bandwidth <= 800e9 / 8


def test_a_card_with_no_nvlink_is_given_none_whatever_the_log_says():
    impossible = replace(healthy(1), device="NVIDIA L40S")
    fit = calibrate(Evidence((impossible,)))
    assert fit.topology.node.link.kind == "pcie"
    assert fit.topology.node.link.bandwidth <= 32e9
    assert any("The fit is poor" in warning for warning in fit.warnings)


def test_a_hump_is_reported_and_moves_neither_small_messages_nor_large_jobs():
    sizes = [2**power for power in range(3, 31, 2)] + [2**20]
    eight = healthy(8, sorted(sizes))
    at_8_mib = dict(eight.times)[2**23]
    humped = tuple((size, 1.5 * at_8_mib if 2**17 <= size <= 2**21 else seconds) for size, seconds in eight.times)
    fit = calibrate(Evidence((replace(eight, times=humped),)), DGX)
    assert "longer than" in fit.findings()[0]["problem"]
    assert fit.curves[0].after[0] <= 1.3 * eight.times[0][1]
    large = healthy(256, [2**20, 2**25])
    assert predict(fit.topology, large) == pytest.approx([seconds for _, seconds in large.times], rel=0.1)


def test_the_interval_widens_with_each_kind_of_distance_from_the_logs():
    record = calibrate(Evidence((healthy(4),)), DGX).topology.calibration
    measured = {"operation": "all-reduce", "nodes": 4, "per_node": 8, "size": 2**26}
    for key, further in (
        ("nodes", (16, 256)),
        ("per_node", (4, 1)),
        ("size", (2**22, 2**10)),
        ("size", (2**30, 2**34)),
    ):
        spreads = [calibrated_spread(record, **measured | {key: value}) for value in (measured[key], *further)]
        assert spreads[0] < spreads[1] < spreads[2]
    assert calibrated_spread(record, **measured | {"operation": "all-to-all"}) > calibrated_spread(record, **measured)


def test_logs_of_large_messages_leave_the_latencies_alone(data, tmp_path):
    logs = [data / f"collectives/h100-xxrjun_{shape}_5colls.log" for shape in ("n01_g8", "n10_g8")]
    figures = json.loads(run("calibrate", *logs, "-t", "dgx-h100", "-o", tmp_path / "t.yaml", "--json"))["figures"]
    latencies = [each for each in figures if "latency" in each["figure"]]
    assert latencies
    assert all(not each["determined"] and each["value"] == each["prior"] for each in latencies)
    shape = "--nodes", 10, "--devices-per-node", 1, "--bytes", "32MiB"
    (row,) = json.loads(run("collective", "all-reduce", "-t", tmp_path / "t.yaml", *shape, "--json"))
    assert row["low_seconds"] <= 1.405e-3 <= row["high_seconds"]  # from the log of that shape


def test_a_real_sick_cluster_is_reported(data):
    data_sheet, sweeps = published(data / "collectives", "ABCI A100")
    problems = " ".join(finding["problem"] for finding in calibrate(Evidence(sweeps), data_sheet).findings())
    assert "links reach 37% of their rate" in problems
    assert "8 nodes are slower than 16" in problems


def miss(topology, sweep):
    return median(
        max(ours / real, real / ours) for (_, real), ours in zip(sweep.times, predict(topology, sweep), strict=True)
    )


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_no_held_out_log_or_range_of_sizes_is_much_worse_than_on_the_data_sheet(data, cluster):
    """Much worse is a median miss that is a fifth larger, as a ratio. Every fourth size is used, for speed."""
    data_sheet, whole = published(data / "collectives", cluster)
    sweeps = [replace(sweep, times=sweep.times[::-4][::-1]) for sweep in whole]

    def sizes(keep):
        return [replace(sweep, times=rows) for sweep in sweeps if (rows := tuple(r for r in sweep.times if keep(r[0])))]

    splits = [
        ([sweep for sweep in sweeps if sweep.source != log], [sweep for sweep in sweeps if sweep.source == log])
        for log in dict.fromkeys(sweep.source for sweep in sweeps)
    ]
    small, large = sizes(lambda size: size < 2**22), sizes(lambda size: size >= 2**22)
    for shown, held_out in splits + ([(small, large), (large, small)] if small else []):
        fitted = calibrate(Evidence(tuple(shown)), data_sheet).topology
        for sweep in held_out:
            assert miss(fitted, sweep) <= 1.2 * miss(data_sheet, sweep), (sweep.source, sweep.operation)


def test_runs_in_a_rack_and_beyond_it_give_back_the_racks_figures():
    rack = load_topology("gb200-nvl72")
    sizes = tuple((size, 1.0) for size in (2**28, 2**30, 2**32))
    shapes = [
        SizeSweep(f"n{nodes}", "nccl", "all-reduce", sizes, 4 * nodes, 4, "NVIDIA GB200") for nodes in (2, 16, 36)
    ]
    sweeps = [replace(s, times=tuple(zip(dict(sizes), predict(rack, s), strict=True))) for s in shapes]
    fit = calibrate(Evidence(tuple(sweeps)))
    assert (fit.topology.node.nvlink_domain, fit.findings()) == (72, [])
    assert [curve.sweep.crosses_network for curve in fit.curves] == [False, False, True]
    assert predict(fit.topology, shapes[-1]) == pytest.approx(predict(rack, shapes[-1]), rel=0.05)


def test_another_clusters_topology_is_a_finding():
    problems = " ".join(
        each["problem"] for each in calibrate(Evidence((healthy(4),)), load_topology("dgx1-v100")).findings()
    )
    assert "ran on a100, and the topology has v100" in problems
    assert "far more than" in problems


def test_a_fault_that_begins_past_two_nodes_is_found_and_the_fit_promises_no_more_than_was_measured():
    logs = [Path(__file__).parent / "logs" / name for name in ("one.log", "two.log", "four_third.log")]
    fit = calibrate_logs(logs, load_topology("dgx-h100"))
    [finding] = fit.findings()
    assert finding["log"].endswith("four_third.log")
    assert "38% of the" in finding["problem"]
    assert fit.curves[-1].after[-1] == pytest.approx(fit.curves[-1].sweep.times[-1][1], rel=0.1)


def test_a_fit_that_is_worse_than_its_start_is_not_kept():
    fit = calibrate_logs([Path(__file__).parent / "logs/narrow_sweep.log"])
    assert fit.topology.collectives.launch_latency == 0
    assert fit.curves[0].after == fit.curves[0].before
    assert any("worse than its start" in note for note in fit.topology.notes)
