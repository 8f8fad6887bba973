from dataclasses import replace

import pytest
from benchmarks.replay import measured_steps_ms, plain_step_ms

from traces.profiles import Job, write
from traincast.studies.inspection.replay import recordings, replayed_step, rerun
from traincast.traces.read import read_trace


def reference(recording):
    """The steady step by the rules that open workloads/workload.py, one operation at a time: the slow, obvious way."""
    workload, traced = recording.workload, recording.workload.traced
    ops, slowdown = workload.ops, traced.overlap_slowdown or 1
    update = 1 + max((index for index, op in enumerate(ops) if op.phase == "backward"), default=-1)
    issued = {}
    for exchange, *times in zip(workload.exchanges, recording.exchange_s, recording.exchange_delay_s, strict=True):
        issued.setdefault(exchange.issued_after, []).append((exchange.awaited_before, sum(times)))
    for gradient, *times in zip(workload.gradients, recording.gradient_s, recording.gradient_delay_s, strict=True):
        issued.setdefault(gradient.ready_after, []).append((update, sum(times)))
    host = device = network = 0.0
    for _ in range(3):
        before, awaited = device, {}
        host += workload.input.batch_s if workload.input and not workload.input.prefetch else 0
        for index, op in enumerate(ops):
            host += op.launch_s
            device = max(device, awaited.get(index, 0))
            if index == update:
                device += (traced.copy_in_s or 0) + (traced.copy_out_s or 0)
                host += traced.copy_in_launch_s + traced.copy_out_launch_s
            device = max(device, host)
            beside = min(op.seconds, max(0, network - device) / slowdown) * (op.kind != "host")
            device += op.seconds + beside * (slowdown - 1)
            host = device if op.sync else host
            for needed_by, seconds in issued.get(index, ()):
                awaited[needed_by] = network = max(network, device) + seconds
        device = max(device, network)
        host = device if workload.on_cpu else host
    return device - before


JOBS = {
    "device-bound": Job(),
    "host-bound": Job(kernel_us=50, host_us=500),
    "input and a sync": Job(input_us=9000, sync=True),
    "slow network, no sizes": Job(ddp=True, world=2, collective_us=9000, slowdown=1.1, shapes=False, sizes=False),
    "gaps between buckets": Job(ddp=True, world=8, per_bucket=1, collective_us=9000, collective_delay_us=700),
    "buckets that block": Job(ddp=True, world=8, collective_us=3000, blocking=True),
    "exchange": Job(ddp=True, world=2, collective_us=2000, slowdown=1.3, exchange=True),
    "fsdp": Job(fsdp=True, world=2, collective_us=3000),
    "cpu with input": Job(gpu=False, input_us=9000),
    "cpu": Job(gpu=False, ddp=True, world=2, collective_us=9000),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_recording_reruns_in_the_traced_time(tmp_path, name):
    trace = read_trace(write(tmp_path, JOBS[name]))
    (recording,) = recordings(trace)
    assert replayed_step(recordings(trace)) == pytest.approx(trace.step_s, rel=0.01)
    assert replayed_step(recordings(trace)) == pytest.approx(reference(recording), rel=0.01)


def test_a_slow_networks_recording_predicts_the_trace_of_a_fast_one(tmp_path):
    slow, fast = (
        read_trace(write(tmp_path / str(us), Job(ddp=True, world=2, collective_us=us, slowdown=1.2)))
        for us in (50_000, 1000)
    )
    (recording,) = recordings(slow)
    assert recording.gradient_s == pytest.approx((0.05,) * 3)
    assert rerun(replace(recording, gradient_s=(0.001,) * 3)) == pytest.approx(fast.step_s, rel=0.01)


def test_every_real_training_profile_reruns_within_three_percent(data):
    steps_ms = measured_steps_ms(data)
    assert len(steps_ms) >= 11
    for path, step_ms in steps_ms.items():
        replayed_s = replayed_step(recordings(read_trace(path)))
        if step_ms is None:
            assert replayed_s is None
        else:
            assert abs(replayed_s * 1e3 / step_ms - 1) < (0.02 if step_ms == 95.7 else 0.03), path.name


def test_each_of_eight_real_ranks_reruns_within_three_percent(data):
    folder = data / "traces/kineto/dlrm-8xv100"
    replayed_ms = [rerun(recording) * 1e3 for recording in recordings(read_trace(folder))]
    assert replayed_ms == pytest.approx([plain_step_ms(path) for path in sorted(folder.iterdir())], rel=0.03)


def test_workers_that_deliver_in_bursts_set_the_mean_pace(tmp_path):
    job = Job(gpu=False, steps=6, workers=True, input_us=90_000, input_every=3)
    trace = read_trace(write(tmp_path, job))
    assert trace.step_s == pytest.approx(job.device_s + 0.03, rel=0.02)
    assert replayed_step(recordings(trace)) == pytest.approx(trace.step_s, rel=0.01)


def test_a_trace_with_no_steps_has_no_replay(tmp_path):
    job = Job(layers=1, steps=1, backward=False, step_marks=False)
    assert replayed_step(recordings(read_trace(write(tmp_path, job)))) is None


def test_a_job_with_pipelined_input_on_side_streams_replays_in_its_traced_time(data):
    """Its host waits for one stream while another runs, and no two of its typical steps launch the same kernels."""
    trace = read_trace(data / "more-traces/comm-bound-8xa100-rank3.json.gz")
    assert replayed_step(recordings(trace)) == pytest.approx(76.8e-3, rel=0.03)
