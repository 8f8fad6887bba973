"""Fitting a topology: known figures come back from logs, and large runs are predicted from small ones."""

import json
from dataclasses import replace
from statistics import median

import numpy as np
import pytest

from calibration.benchmark_logs import SIZES, nccl_log, osu_log, perftest_log, ring_times
from calibration.published import with_hump
from traincast.calibration.evidence import Evidence, SizeSweep
from traincast.calibration.fit_topology import calibrate
from traincast.calibration.read import read_evidence, settled
from traincast.calibration.timing import communicator, predict
from traincast.network.load import load_topology, overridden, to_topology, topology_document
from traincast.network.write import topology_yaml
from traincast.predict.one_collective import outcome

GIGABIT_PAYLOAD = 125e6 * 1448 / 1514


def changed(name, changes):
    return to_topology(overridden(topology_document(name), changes))


def fit_of(folder, logs, given=None, **flags):
    for at, text in enumerate(logs):
        (folder / f"{at}.log").write_text(text)
    return calibrate(settled(read_evidence([folder]), given, **flags), given)


def simulated(topology, nodes):
    sweep = SizeSweep("", "nccl", "all-reduce", tuple((size, 1.0) for size in SIZES), nodes * 8, 8)
    return np.array(predict(topology, sweep))


def noisy_logs(topology):
    random = np.random.default_rng(1)
    times = {nodes: simulated(topology, nodes) * random.lognormal(0, 0.01, len(SIZES)) for nodes in (1, 2, 4)}
    times[4][-2] *= 5  # a stray row
    return [nccl_log(zip(SIZES, each, strict=True), nodes, 8, device="A100-SXM4-40GB") for nodes, each in times.items()]


def test_a_textbook_ring_gives_back_its_rate_and_latency(tmp_path):
    logs = [nccl_log(ring_times(ranks, GIGABIT_PAYLOAD, 300e-6), ranks, backend="gloo") for ranks in (2, 4)]
    fitted = fit_of(tmp_path, logs).topology
    assert fitted.network.link.bandwidth == pytest.approx(125e6, rel=0.01)
    assert fitted.network.link.latency == pytest.approx(300e-6, rel=0.15)
    assert (fitted.calibration.library, fitted.calibration.measured, fitted.calibration.nodes) == (
        "gloo",
        ("network",),
        4,
    )


def test_known_figures_come_back_through_noise_and_a_stray_row(tmp_path):
    truth = changed(
        "dgx-a100",
        {"network.link.efficiency": 0.7, "node.link.bandwidth": "200 GB/s", "collectives.launch_latency": "20 us"},
    )
    fit = fit_of(tmp_path, noisy_logs(truth), load_topology("dgx-a100"))
    assert fit.topology.network.link.efficiency == pytest.approx(0.7, rel=0.02)
    assert fit.topology.node.link.bandwidth == pytest.approx(200e9, rel=0.02)
    # A launch and a hop inside the node trade against each other: their sum is known, and each only loosely.
    launch = next(each for each in fit.estimates if each.parameter.key == "collectives.launch_latency")
    assert abs(np.log(launch.value / 20e-6)) < 3 * launch.spread
    assert simulated(fit.topology, 1) == pytest.approx(simulated(truth, 1), rel=0.08)
    assert fit.topology.network.shape == "rail"
    assert any("1 row off the fit" in warning for warning in fit.warnings)
    assert simulated(fit.topology, 64) == pytest.approx(simulated(truth, 64), rel=0.08)


def test_the_nics_and_a_disabled_protocol_are_found_without_a_topology(tmp_path):
    truth = changed("dgx-a100", {"node.nics": 4, "collectives.protocols": ["simple"], "collectives.tuned": True})
    fitted = fit_of(tmp_path, noisy_logs(truth)).topology
    assert (fitted.node.device, fitted.node.devices, fitted.node.nics) == ("a100", 8, 4)
    assert (fitted.network.link.bandwidth, fitted.collectives.protocols) == (25e9, ("simple",))
    assert simulated(fitted, 32) == pytest.approx(simulated(truth, 32), rel=0.08)


def test_a_plugin_that_is_slow_to_post_messages_is_found_without_a_topology(tmp_path):
    truth = changed("dgx-a100", {"node.nics": 4, "network.link": "slingshot-11"})
    fitted = fit_of(tmp_path, noisy_logs(truth)).topology
    assert fitted.network.link.message_gap == pytest.approx(18e-6, rel=0.1)
    assert simulated(fitted, 64) == pytest.approx(simulated(truth, 64), rel=0.1)


def test_a_fall_back_to_sockets_leaves_the_plugins_figures_behind(tmp_path):
    log = "host0:1:1 [0] NCCL INFO Using network Socket\n" + nccl_log(ring_times(16, 3e9, 1e-5), 2, 8, device="A100")
    link = fit_of(tmp_path, [log], changed("dgx-a100", {"network.link": "slingshot-11"})).topology.network.link
    assert (link.transport, link.message_gap, link.all_to_all_efficiency) == ("tcp", 0, 1)


def test_where_logs_cannot_tell_nccl_keeps_its_own_table_and_the_interval_spans_the_other(tmp_path):
    truth = changed("dgx-a100", {"collectives.tuned": True})
    misfit = np.random.default_rng(0).lognormal(0, 0.08, (3, len(SIZES)))
    logs = [
        nccl_log(zip(SIZES, simulated(truth, nodes) * off, strict=True), nodes, 8, device="A100-SXM4-40GB")
        for nodes, off in zip((1, 2, 4), misfit, strict=True)
    ]
    (tmp_path / "fitted.yaml").write_text(topology_yaml(fit_of(tmp_path, logs).topology))
    fitted = load_topology(str(tmp_path / "fitted.yaml"))
    assert not fitted.collectives.tuned
    assert any("about as well" in note and "picks the fastest" in note for note in fitted.notes)
    assert fitted.calibration.rival_distance(4, 2**30) == 0 < fitted.calibration.rival_distance(16, 2**30)
    for size in (2**24, 2**27, 2**30):
        ours, real = (outcome(communicator(one, 128, 8, "nccl"), "nccl", "all-reduce", size) for one in (fitted, truth))
        assert ours.interval[0] <= real.seconds <= ours.interval[1]


def test_slow_tcp_on_a_fast_wire_is_put_down_to_the_host(tmp_path):
    given = changed("pcie-server", {"network.link": "ethernet-100g"})
    fitted = fit_of(tmp_path, [nccl_log(ring_times(2, 1.5e9, 50e-6), backend="gloo")], given).topology
    assert fitted.node.tcp_bandwidth == pytest.approx(1.5e9, rel=0.03)
    assert fitted.network.link.bandwidth == 12.5e9


def test_a_log_faster_than_the_stated_wire_raises_it_and_says_so(tmp_path):
    given = changed("pcie-server", {"network.link": "ethernet-1g"})
    fitted = fit_of(tmp_path, [nccl_log(ring_times(2, 10 * GIGABIT_PAYLOAD, 50e-6), backend="gloo")], given).topology
    assert fitted.network.link.bandwidth == pytest.approx(1.25e9, rel=0.03)
    assert any("line rate was raised" in note for note in fitted.notes)


def test_what_the_logs_cannot_show_is_not_called_measured(tmp_path):
    one_node = fit_of(tmp_path, noisy_logs(load_topology("dgx-a100"))[:1])
    assert one_node.topology.calibration.measured == ("node",)
    assert any("No run crosses the network" in warning for warning in one_node.warnings)
    large_only = fit_of(tmp_path, [nccl_log(ring_times(2, 1e8, 1e-4, SIZES[-2:]), backend="gloo")])
    assert any("do not determine network.link.latency" in warning for warning in large_only.warnings)


def test_tests_of_one_link_set_its_efficiency_and_latency(tmp_path):
    logs = [perftest_log("Gb", 80.0), osu_log("Latency", [(8, 4.0)])]
    link = fit_of(tmp_path, logs, load_topology("dgx1-v100")).topology.network.link
    assert (link.efficiency, link.latency) == pytest.approx((0.8, 4e-6), rel=0.01)


def test_mpi_collectives_are_fitted_once_their_ranks_are_given(tmp_path):
    log = osu_log("Allreduce Latency", [(size, seconds * 1e6) for size, seconds in ring_times(4, 10e9, 2e-6)])
    fit = fit_of(tmp_path, [log], nodes=4, per_node=1)
    assert fit.topology.network.link.bandwidth * fit.topology.network.link.efficiency == pytest.approx(10e9, rel=0.02)
    assert any("MPI" in warning for warning in fit.warnings)


@pytest.mark.parametrize(("cluster", "target"), [("azure-ndv4", 0.05), ("abci-v100", 0.07), ("abci-a100", 0.12)])
@pytest.mark.parametrize("hump", [1, 3])
def test_runs_on_four_nodes_predict_larger_real_ones(data, cluster, target, hump):
    sweeps = settled(read_evidence(sorted((data / "collectives").glob(f"{cluster}_*allreduce.log"))), None).sweeps
    fitted = calibrate(Evidence(tuple(with_hump(sweep, hump) for sweep in sweeps if sweep.nodes <= 4))).topology
    assert fitted.network.link.ll128
    assert (fitted.collectives.tuned, fitted.collectives.protocols, fitted.collectives.algorithms) == (False, (), ())
    held_out = [replace(s, times=tuple(row for row in s.times if row[0] >= 2**20)) for s in sweeps if s.nodes > 4]
    errors = [
        abs(ours / real - 1) for s in held_out for (_, real), ours in zip(s.times, predict(fitted, s), strict=True)
    ]
    assert median(errors) <= target


def test_the_command_writes_a_topology_that_defaults_to_the_library_measured(traincast, tmp_path, open_page):
    log, output, page = tmp_path / "<b>two.log", tmp_path / "lab.yaml", tmp_path / "fit.html"
    log.write_text(nccl_log(ring_times(2, GIGABIT_PAYLOAD, 300e-6), backend="gloo"))
    assert "network.link.bandwidth" in traincast("calibrate", log, "-o", output, "--report", page).stdout
    answer = traincast("collective", "all-reduce", "--topology", output, "--nodes", 8, "--bytes", "64MiB", "--json")
    (row,) = json.loads(answer.stdout)
    assert row["seconds"] == pytest.approx(ring_times(8, GIGABIT_PAYLOAD, 300e-6, [2**26])[0][1], rel=0.01)
    assert (row["basis"], row["candidates"][0]["estimate_s"]) == ("calibrated", None)  # gloo makes no estimate
    shown = open_page(page)
    shown.wait_for_selector(".scatterlayer .point")
    assert "<b>two.log" in shown.inner_text("body")
    assert "this is an input" in traincast("calibrate", log, "-o", log, status=2).stderr
