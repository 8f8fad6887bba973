"""Fits to throughputs that the simulator made under known conditions, and the intervals around them."""

import math
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from traincast.config.settings import Settings
from traincast.engine.scale_factors import NOMINAL, ScaleFactors
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.network.topology import Topology
from traincast.predict.prediction import predict
from traincast.strategies.build import build_program, place
from traincast.uncertainty.factors import BENCH_NETWORK, TRACE_IT, TRACE_LONGER
from traincast.uncertainty.fit_throughput import fit_uncertainty
from traincast.uncertainty.interval import quantiles, step_draws
from traincast.uncertainty.posterior import prior
from traincast.uncertainty.response import Response, as_draw
from traincast.workloads.load import load_workload
from traincast.workloads.workload import Provenance

TRUTH = ScaleFactors(compute=1.4, tcp=0.35, bookkeeping=0.01)


def job(nodes, per_node=4, link="ethernet-25g", model="vgg16", calibration=None, **settings):
    cluster = {"node": {"devices": 4, "link": "nvlink2"}, "network": {"shape": "switch", "link": link}}
    topology = Topology.model_validate(cluster | {"calibration": calibration})
    return place(load_workload(model, device="v100", batch=64), Settings(**settings), topology, nodes, per_node)


def true_rate(one, scales=TRUTH):
    return 64 * one.ranks / simulate(build_program(one), scales).step_s


def fitted(*shapes, scales=TRUTH):
    return fit_uncertainty([(job(*shape), true_rate(job(*shape), scales)) for shape in shapes])


def width(one, uncertainty=None):
    fast, slow = predict(one, uncertainty).interval.step
    return math.log(slow / fast)


def test_two_nodes_reveal_a_slow_tcp_stack_that_the_prior_misses():
    uncertainty_of, asked = fitted((1, 1), (1, 4), (2, 4)), job(4)
    assert predict(asked).samples_per_s > 1.4 * true_rate(asked)
    assert predict(asked, uncertainty_of(asked)).samples_per_s == pytest.approx(true_rate(asked), rel=0.08)
    assert uncertainty_of(asked).centre.compute == pytest.approx(1.4, rel=0.02)


def test_what_a_slow_network_taught_of_itself_is_not_held_against_a_fast_one():
    uncertainty_of, asked = fitted((1, 1), (1, 4), (2, 4)), job(4, link="infiniband-hdr")
    assert np.array_equal(uncertainty_of(asked).draws["network"], prior(asked).draws["network"])
    assert predict(asked, uncertainty_of(asked)).samples_per_s == pytest.approx(true_rate(asked), rel=0.05)


def test_one_node_leaves_a_slow_tail_on_a_fast_network_that_a_run_on_two_removes():
    def interval(*shapes):
        runs = [job(*shape, link="infiniband-hdr", model="resnet50") for shape in shapes]
        asked = job(16, link="infiniband-hdr", model="resnet50")
        return predict(asked, fit_uncertainty([(one, true_rate(one, NOMINAL)) for one in runs])(asked)).interval.step

    (fast, slow), (_, tried) = interval((1, 1), (1, 4)), interval((1, 1), (1, 4), (2, 4))
    assert slow > 1.15 > tried  # published jobs on 16 such nodes took up to 1.8 times as long as one node suggested
    assert slow - 1 > 2 * (1 - fast)


@pytest.mark.parametrize("wrong", range(4))
@pytest.mark.parametrize("factor", [0.1, 2])
def test_one_mistyped_point_is_outvoted(wrong, factor):
    jobs = [job(1, 1), job(1, 4), job(2), job(4), job(8)]
    points = [(one, true_rate(one) * (factor if at == wrong else 1)) for at, one in enumerate(jobs)]
    asked = job(16)
    posterior = fit_uncertainty(points)
    assert predict(asked, posterior(asked)).samples_per_s == pytest.approx(true_rate(asked), rel=0.1)
    assert list(posterior.distrusted) == ([] if (wrong, factor) == (0, 2) else [wrong])  # real jobs do lose half


def test_predictions_pass_through_runs_that_the_model_cannot_explain():
    """Each doubling loses a tenth more, on a network too fast to matter."""
    jobs = [job(*shape, "infiniband-hdr", "resnet50") for shape in [(1, 1), (1, 4), (2, 4), (4, 4), (16, 4)]]
    rates = [400 * one.ranks / (1 + 0.1 * math.log2(one.ranks)) for one in jobs]
    posterior = fit_uncertainty(list(zip(jobs[:-1], rates[:-1], strict=True)))
    *shown, beyond = (predict(one, posterior(one)).samples_per_s for one in jobs)
    assert shown == pytest.approx(rates[:-1], rel=0.005)
    assert beyond == pytest.approx(rates[-1], rel=0.06)  # with no further loss it would be 14% too fast


def test_the_largest_run_is_believed_however_slow_it_is():
    jobs = [job(*shape, "infiniband-hdr", "resnet50") for shape in [(1, 1), (1, 2), (1, 4), (2, 4)]]
    posterior = fit_uncertainty(list(zip(jobs, [400, 796, 1580, 900], strict=True)))
    assert not posterior.distrusted
    assert predict(jobs[-1], posterior(jobs[-1])).samples_per_s == pytest.approx(900, rel=0.005)


def test_repeats_give_their_median_and_the_odd_one_is_named():
    posterior = fit_uncertainty([(job(1), rate) for rate in (800, 810, 700)])
    assert predict(job(1), posterior(job(1))).samples_per_s == pytest.approx(800, rel=0.005)
    assert list(posterior.distrusted) == [2]


def test_each_measurement_narrows_the_interval():
    asked, shapes = job(8, model="resnet50"), [(1, 1), (2, 4), (8, 4)]
    jobs = [job(*shape, model="resnet50") for shape in shapes]
    points = [(one, true_rate(one)) for one in jobs]
    widths = [width(asked, fit_uncertainty(points[:count])(asked)) for count in range(4)]
    assert widths == sorted(widths, reverse=True)
    assert widths[-1] < widths[0] / 3


def test_the_interval_widens_far_beyond_the_measured_sizes():
    uncertainty_of = fitted((1, 1), (1, 4), (2, 4, "infiniband-hdr"))
    near, far = (job(nodes, link="infiniband-hdr") for nodes in (2, 1024))
    assert width(far, uncertainty_of(far)) > max(2 * width(near, uncertainty_of(near)), 0.12)


def test_a_calibrated_network_narrows_the_interval_and_is_taken_at_its_word():
    calibration = {"source": "a log", "measured": ["node", "network"], "error": 0.03}
    guessed, calibrated = job(2), job(2, calibration=calibration)
    assert width(calibrated) < width(guessed)
    assert (prior(calibrated).centre.tcp, prior(calibrated).centre.network) == (1, 1)


def test_the_remedy_is_for_what_is_least_known():
    assert predict(job(2, link="infiniband-hdr")).interval.remedy == TRACE_IT
    assert predict(job(2), fitted((1, 1), (1, 4))(job(2))).interval.remedy == BENCH_NETWORK


def test_priors_move_no_expected_value():
    assert prior(job(8, library="gloo")).centre == prior(job(8, strategy="byteps")).centre == NOMINAL


def test_a_calibration_says_nothing_of_another_library():
    calibration = {"source": "a log", "measured": ["node", "network"], "error": 0.03}
    workload = structs.replace(job(1).workload, provenance=Provenance("measured", "", error=0.03))

    def predicted(library, calibration):
        one = job(2, calibration=calibration, library=library)
        return predict(place(workload, one.config, one.allocation.cluster.topology, 2))

    assert predicted("nccl", calibration).basis == "calibrated"
    assert predicted("gloo", calibration).basis == "projected"
    assert predicted("gloo", calibration).interval == predicted("gloo", None).interval


def test_measured_runs_calibrate_only_the_gpu_and_links_that_they_used():
    one_node, two_nodes = fitted((1, 4)), fitted((2, 4))
    other_gpu = replace(job(1), workload=load_workload("vgg16", device="h100", batch=64))
    assert one_node(job(1)).basis == two_nodes(job(64)).basis == "calibrated"
    assert one_node(job(2)).basis == one_node(other_gpu).basis == "projected"
    assert two_nodes(job(2, link="infiniband-hdr")).basis == "projected"


def test_an_interval_never_passes_the_line_rate():
    one = job(4, 1, "ethernet-1g")
    prediction = predict(one)
    assert prediction.step_s * prediction.interval.step[0] >= 2 * 3 / 4 * one.workload.gradient_bytes / (1e9 / 8)


def test_options_are_compared_under_the_same_unknowns():
    edr, hdr = (step_draws(job(4, link=link, model="resnet50")) for link in ("infiniband-edr", "infiniband-hdr"))
    assert np.ptp(np.log(quantiles(edr / hdr))) < np.ptp(np.log(quantiles(edr))) / 5


@pytest.mark.parametrize("strategy", ["ddp", "horovod", "fsdp", "parameter-server"])
def test_the_interpolated_step_follows_the_engine(strategy):
    program = build_program(one := job(4, strategy=strategy))
    response, random = Response(one, program).cover_all(), np.random.default_rng(0)
    for logarithms in random.normal(0, 0.5, (8, 5)).tolist():
        names = ("compute", "tcp", "latency", "jitter", "bookkeeping")
        scales = ScaleFactors(**dict(zip(names, map(math.exp, logarithms), strict=True)))
        assert response.step_s(as_draw(scales))[0] == pytest.approx(simulate(program, scales).step_s, rel=0.05)


def test_a_guess_widens_the_interval():
    assert width(replace(job(2), guessed=frozenset({"network"}))) > width(job(2))


def test_no_points_give_the_prior():
    assert predict(job(2), fit_uncertainty([])(job(2))) == predict(job(2))


@pytest.mark.parametrize("rate", [0, -1, math.nan, math.inf])
def test_an_impossible_throughput_is_refused(rate):
    with pytest.raises(InputError, match="finite and above zero"):
        fit_uncertainty([(job(1), rate)])


def test_a_job_that_was_traced_is_not_told_to_get_a_trace():
    one = job(1, per_node=1)
    traced = structs.replace(one.workload, provenance=Provenance("measured", "", error=0.03))
    assert predict(place(traced, one.config, one.allocation.cluster.topology, 1, 1)).interval.remedy == TRACE_LONGER


def test_a_link_that_nobody_measured_may_be_far_slower_but_not_far_faster():
    low, high = quantiles(prior(job(2, link="infiniband-hdr")).draws["network"])
    assert 1 / low > high**2
