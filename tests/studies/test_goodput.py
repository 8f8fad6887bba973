"""Goodput against a replay of failures, against published runs, and in an experiment's days and money."""

import math
import random
import statistics
from dataclasses import replace

import pytest
import simpy

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.predict.goodput import DAY_S, GoodputSettings, Reliability, checkpoint_bytes, reliability_of
from traincast.studies.sizes import requests_of

HOUR_S = 3600.0
# A failure every 3 hours, and a checkpoint that takes 2 minutes to write.
JOB = Reliability(step_s=10, failures_per_s=1 / (3 * HOUR_S), restart_s=600, checkpoint_bytes=120, storage_bandwidth=1)


def replay(job, work_s, seed):
    """Return how long `work_s` of training takes when nodes fail at random, and are repaired in a log-normal time."""
    env, rng, saved = simpy.Environment(), random.Random(seed), [0.0]
    spares = simpy.Container(env, init=job.spare_nodes or 0)
    write_s = job.checkpoint_bytes / job.storage_bandwidth

    def attempt(restarted):
        try:
            yield env.timeout((job.restart_s + write_s) * restarted)
            done_s, pending = saved[0], None
            while done_s < work_s:
                span_s = min(job.checkpoint_interval_s, work_s - done_s)
                if pending is None:
                    yield env.timeout(span_s)
                else:  # the last checkpoint is still being written
                    yield env.timeout(min(write_s, span_s))
                    saved[0] = pending
                    yield env.timeout(max(0.0, span_s - write_s))
                done_s += span_s
                if job.staging_s is None:
                    yield env.timeout(write_s)
                    saved[0] = done_s
                else:
                    yield env.timeout(job.staging_s)
                    pending = done_s
        except simpy.Interrupt:
            pass

    def repair():
        yield env.timeout(rng.lognormvariate(math.log(job.repair_s) - 0.5, 1))
        yield spares.put(1)

    def run():
        running = env.process(attempt(restarted=False))
        while running not in (yield running | env.timeout(rng.expovariate(job.failures_per_s))):
            running.interrupt()
            if job.spare_nodes is not None:
                env.process(repair())
                yield spares.get(1)
            running = env.process(attempt(restarted=True))

    env.run(env.process(run()))
    return env.now


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"interval_s": 2 * HOUR_S},
        {"staging_s": 20, "checkpoint_bytes": 900},
        {"spare_nodes": 3, "repair_s": 6 * HOUR_S},
    ],
)
def test_goodput_is_within_1_percent_of_a_replay(changes):
    job, work_s = replace(JOB, **changes), 800 * DAY_S
    assert job.goodput == pytest.approx(work_s / replay(job, work_s, seed=1), rel=0.01)


def test_the_spread_of_short_runs_is_that_of_replays():
    runs = [replay(JOB, 2 * DAY_S, seed) for seed in range(150)]
    mean_s = statistics.mean(runs)
    assert JOB.luck(mean_s) == pytest.approx(statistics.stdev(runs) / mean_s, rel=0.25)


@pytest.mark.parametrize("size", [1e-3, 120, 20_000])
def test_no_interval_beats_the_best(size):
    job = replace(JOB, checkpoint_bytes=size, step_s=1e-3)
    others = [replace(job, interval_s=job.checkpoint_interval_s * factor).goodput for factor in (0.98, 1.02)]
    assert job.goodput > max(others)


def test_without_failures_only_the_checkpoints_cost():
    assert replace(JOB, failures_per_s=0).goodput == 1
    assert replace(JOB, failures_per_s=0, interval_s=1080).goodput == pytest.approx(1080 / 1200)


def job_of(model, nodes, **keys):
    return requests_of((model,), "dgx-h100", [nodes], Document({"batch": 1} | keys, "test"))[0].case.job()


def test_blooms_checkpoint():
    """2.3 TB, written in 40 s, with a GPU lost about once a week (its authors' chronicles)."""
    job = job_of("gpt:layers=70,hidden=14336,heads=112,vocabulary=250880", 48, tp=4, pp=12, global_batch=2048)
    bloom = reliability_of(job, 100, 2048, GoodputSettings(), "rent")
    assert bloom.checkpoint_bytes == pytest.approx(2.3e12, rel=0.1)
    assert bloom.checkpoint_interval_s == pytest.approx(math.sqrt(2 * 40 * 7 * DAY_S), rel=0.15)  # Young's formula


@pytest.mark.parametrize(
    ("model", "keys", "size"),
    [  # MLPerf Storage's checkpoints, whose GB are 2^30 bytes
        ("llama-3-8b", {"framework": "megatron"}, 105 * 2**30),
        ("llama-3-70b", {"tp": 8, "pp": 2, "cp": 2}, 912 * 2**30),
        ("mixtral-8x7b", {"tp": 2, "ep": 8}, 46.7e9 * 14),  # 16-bit weights; fp32 ones and Adam's two moments
    ],
)
def test_a_checkpoint_holds_the_whole_model_however_it_is_split(model, keys, size):
    assert checkpoint_bytes(job_of(model, 4, **keys)) == pytest.approx(size, rel=0.01)


def test_llama_3s_effective_training_time():
    """Above 90%, with 419 unplanned interruptions in 54 days on 16,384 GPUs (arXiv:2407.21783)."""
    job = job_of("llama-3-405b", 2048, tp=8, pp=16, global_batch=2048, sequence=8192)

    def run(**settings):
        return reliability_of(job, 6, 2048, GoodputSettings(**settings), "rent")

    assert run().failures_per_s * 54 * DAY_S == pytest.approx(419, rel=0.1)
    assert 0.9 < run(storage_bandwidth="1 TB/s").goodput < 0.95
    assert 0.9 < run(storage_bandwidth="1 TB/s", checkpoint="asynchronous").goodput < 0.95
    assert 0.8 < run().goodput < 0.85  # BLOOM's storage would not have done


PRICED = {"extends": "dgx1-v100", "node": {"price_per_hour": 10}}
LONG = {"topology": PRICED, "nodes": 100, "samples": 1e11}


def test_an_experiment_counts_the_bad_days_only_when_asked(study):
    plain = study(**LONG)
    row = plain.table.iloc[0]
    assert row["train_s"] == pytest.approx(1e11 / row["samples_per_s"])
    assert "leave out checkpoints and failures" in plain.summary
    asked = study(**LONG, goodput=True)
    bad = asked.table.iloc[0]
    # 0.4 failures a day, each costing a restart of 10 minutes; a checkpoint of 300 MB takes next to nothing.
    assert bad["goodput"] == pytest.approx(1 - 0.4 * 600 / DAY_S, abs=3e-4)
    assert bad["checkpoint_bytes"] == 3e8
    assert bad["train_s"] == pytest.approx(row["train_s"] / bad["goodput"])
    assert bad["train_cost"] == pytest.approx(1000 * bad["train_s"] / HOUR_S)
    assert "4 failures in 1,000 node-days (assumed)" in asked.summary


def test_unknown_failure_rates_widen_the_interval(study):
    known = {"checkpoint_size": "20 TB", "restart": "10 min", "storage_bandwidth": "57 GB/s"}
    stated, assumed = (
        study(**LONG, goodput=known | rate).table.iloc[0] for rate in ({"failures_per_1000_node_days": 4}, {})
    )
    assert stated["train_s"] == pytest.approx(assumed["train_s"])
    assert assumed["low_train_s"] < stated["low_train_s"] < stated["high_train_s"] < assumed["high_train_s"]


def test_spare_nodes_are_paid_for_and_save_waiting(study):
    none, ten = (study(**LONG, **{"goodput.spare_nodes": spares}).table.iloc[0] for spares in (0, 10))
    assert ten["cost_per_hour"] == pytest.approx(1100)
    assert none["goodput"] == pytest.approx(2.5 / (2.5 + 5.5), rel=0.01)  # days between failures, and of repair
    assert ten["goodput"] > 0.99


def test_storage_caps_the_input_rate(study):
    goodput = {"storage_bandwidth": "1 GB/s", "sample_size": "1 MB", "failures_per_1000_node_days": 0}
    results = study(**LONG, goodput=goodput)
    assert results.table.loc[0, ["low_train_s", "train_s"]].tolist() == pytest.approx([1e11 / 1000] * 2)
    assert "which feeds only" in results.summary


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"goodput": {"restart": 10}}, r"study.yaml:\d+: goodput.restart: .*needs a unit"),
        ({"goodput": {"spares": 1}}, 'did you mean "spare_nodes"'),
        ({"goodput": True, "samples": None}, "needs the length of training"),
        ({"goodput": {"failures_per_1000_node_days": 1e5}}, "would hardly advance"),
        ({"tokens": "2T"}, "give the length of training once"),
        ({"tokens": "2 TB", "samples": None}, "not a number of tokens"),
        ({"tokens": "2T", "samples": None}, "sequence length of toy is not known"),
    ],
)
def test_a_faulty_length_is_refused(study, keys, message):
    with pytest.raises(InputError, match=message):
        study(**LONG | keys)
