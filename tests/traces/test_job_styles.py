"""At the traced size, the simulated job sends the traced bytes by the traced operations, or says what differs.

These GPU traces are acted out from a script. Real jobs on gloo are in tests/tracers/test_parallel_jobs.py.
"""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

import traincast
from traces.profiles import AUTOGRAD, HOOK, MAIN, Job, _Run, profile, write
from traces.simulated import job_of, simulated
from traincast.errors import InputError
from traincast.predict.prediction import predict
from traincast.strategies.build import memory_of
from traincast.studies.inspection.run import inspect
from traincast.traces.read import read_trace
from traincast.workloads.load import load_workload
from traincast.workloads.workload import Sharding

CASES = Path(__file__).parent / "cases"
WORLD, WEIGHT, ACTIVATION = 8, 4 * 512**2, 4 * 32 * 512
CALLS = {
    "AR": ("allreduce_", "all-reduce"),
    "RS": ("_reduce_scatter_base_", "reduce-scatter"),
    "RE": ("reduce_", "reduce-scatter"),
    "AG": ("_allgather_base_", "all-gather"),
    "BC": ("broadcast_", "broadcast"),
    "AA": ("alltoall_base_", "all-to-all"),
    "SR": ("send", "send-receive"),
}


def acted(folder, script, names=None):
    """Write the trace of a step that runs `script`, and return it with the bytes that the step sends.

    F, B and O are a layer's forward pass, its backward pass and the optimiser, and `wait` is 5 ms in which a receive
    waits. `AR:w2:dp4` is an all-reduce of two weights among the 4 ranks of the group dp, and `a` is an activation. A
    collective is asked for from a gradient's hook after `hook/`, by FSDP after `fsdp/`, and in backward after `back/`.
    """
    run, sent = _Run(Job(world=WORLD, collective_us=100)), Counter()
    spans = {"hook": HOOK + "torch::autograd::AccumulateGrad", "fsdp": "FSDP::work", "back": HOOK + "MmBackward0"}
    dims = [[32, 512], [512, 512]]

    def collective(word):
        kind, unit, count, group, size = re.fullmatch(r"(..):([wa])([\d.]*):([a-z]+)(\d+)", word).groups()
        (call, operation), elements = CALLS[kind], int(float(count or 1) * (WEIGHT if unit == "w" else ACTIVATION) / 4)
        described = {"Group size": int(size), "Process Group Name": group}
        run.collective(
            call, call, elements, described=described | {"Process Group Description": (names or {}).get(group)}
        )
        run.wait()
        sent[operation] += 4 * elements / 3

    def step():
        for word in script.split():
            run.thread = AUTOGRAD if word == "B" or word[:4] in ("hook", "back") else MAIN
            run.job.collective_us = 5100 if word == "wait" else 100
            if word == "F":
                run.compute("aten::mm", "sgemm_nn", 1000, dims)
            elif word == "B":
                run.span(spans["back"], lambda: run.compute("aten::mm", "sgemm_dgrad", 2000, dims))
                run.span(spans["hook"], lambda: run.accumulate(0, syncing=False))
            elif word == "O":
                run.span("Optimizer.step#Adam.step", lambda: run.compute("aten::_fused_adam_", "adam", 1000))
            elif "/" in word:
                run.span(spans[word[:4]], lambda word=word: collective(word[5:]))
            else:
                collective("SR:a:pp2" if word == "wait" else word)

    for number in range(3):
        run.span(f"ProfilerStep#{number}", step, "user_annotation")
    (folder / "trace.json").write_text(json.dumps(profile(Job(world=WORLD, steps=0)) | {"traceEvents": run.events}))
    return folder / "trace.json", dict(sent)


FSDP_PASS = "fsdp/AG:w:dp8 F " * 3 + "fsdp/AG:w:dp8 B fsdp/RS:w:dp8 " * 3
TENSOR_PASS = "F AR:a:tp2 " * 3 + "B back/AR:a:tp2 " * 3
STYLES = {  # the script, the settings that it comes to, and its split
    "ZeRO 1": ("F F B B AR:w2:dp8 O AG:w1:dp8", {"zero_stage": 1, "gather_in_forward": False}, {}),
    "ZeRO 2": (
        "F F B hook/RE:w:dp8 B RE:w:dp8 " * 2 + "O AG:w1:dp8",
        {"zero_stage": 2, "reduce_each_pass": True, "accumulation": 2},
        {},
    ),
    "ZeRO 3, one bucket": ("AG:w:dp8 F " * 3 + "back/AG:w:dp8 B " * 3 + "RS:w3:dp8 O", {"zero_stage": 3}, {}),
    "FSDP, accumulation": (FSDP_PASS * 4 + "O", {"zero_stage": 3, "accumulation": 4}, {}),
    "FSDP, frozen units": ("fsdp/AG:w9:dp8 F " * 3 + "B fsdp/RS:w:dp8 B B O", {"zero_stage": 2}, {}),
    "FSDP, hybrid": (
        "fsdp/AG:w:in4 F " * 2 + "fsdp/AG:w:in4 B fsdp/RS:w:in4 fsdp/AR:w0.25:out2 " * 2 + "O",
        {"zero_stage": 3, "shard_gpus": 4},
        {},
    ),
    "a script that averages after backward": ("F F B B AR:w:dp8 AR:w:dp8 O", {"overlap": False}, {}),
    "Megatron": (
        "AG:w1.5:dp4 " + TENSOR_PASS * 3 + "RS:w3:dp4 O",
        {"zero_stage": 1, "gather_in_forward": True, "gather_each_pass": False, "accumulation": 3},
        {"tp": 2},
    ),
    "sequence parallel": (
        "AG:a:tp4 F RS:a:tp4 " * 2 + "back/AG:a:tp4 B back/RS:a:tp4 hook/AR:w:dp2 " * 2 + "O",
        {},
        {"tp": 4},
    ),
    "tensor parallel alone": (TENSOR_PASS.replace("tp2", "tp8") + "O", {}, {"tp": 8}),
    "pipeline": ("F F SR:a:pp2 F F SR:a:pp2 wait B B SR:a:pp2 B B AR:w2:dp4 O", {}, {"pp": 2}),
    "tensor, pipeline and a sharded optimiser": (
        "F AR:a:tp2 SR:a:pp2 F AR:a:tp2 SR:a:pp2 wait B back/AR:a:tp2 SR:a:pp2 B RS:w:dp2 O AG:w:dp2",
        {"zero_stage": 1},
        {"tp": 2, "pp": 2},
    ),
    "experts": ("F AA:a:ep4 F AA:a:ep4 B back/AA:a:ep4 hook/AR:w:edp2 B hook/AR:w:dp8 O", {}, {"ep": 4}),
    "sharded embeddings beside DDP": ("F RS:a:node4 F RS:a:node4 B back/AG:a:node4 B hook/AR:w2:dp8 O", {}, {}),
    "features gathered for a contrastive loss": ("F AG:w4:dp8 F B B hook/AR:w2:dp8 O", {}, {}),
}


@pytest.mark.parametrize("style", STYLES)
def test_the_traced_size_sends_the_traced_bytes_and_more_ranks_add_replicas(tmp_path, style):
    script, settings, split = STYLES[style]
    path, traced = acted(tmp_path, script)
    sent, notes = simulated(path, WORLD)
    assert sent == pytest.approx(traced)
    assert "At the traced size" not in notes + simulated(path, 4 * WORLD)[1]
    job = job_of(path, 4 * WORLD)
    assert {key: getattr(job.config, key) for key in settings} == settings
    assert job.workload.sharding == Sharding(**split)
    assert job.mesh.dp == 4 * WORLD / split.get("tp", 1) / split.get("pp", 1)
    assert (job.workload.traced.strategy == "fsdp") == ("zero_stage" in settings)


@pytest.mark.parametrize(
    ("description", "split"),
    [
        ("CONTEXT_PARALLEL_GROUP", {"cp": 2}),
        ("mesh_cp", {"cp": 2}),
        ("EXPERT_MODEL_PARALLEL_GROUP", {"ep": 2}),
        ("TENSOR_MODEL_PARALLEL_GROUP", {"tp": 2}),
    ],
)
def test_a_groups_own_name_decides_its_axis(tmp_path, description, split):
    names = {"x": description, "dp": "DATA_PARALLEL_GROUP_WITH_CP"}
    path, _ = acted(tmp_path, f"F AA:a:x2 F B B hook/AR:w2:dp{4 if 'tp' in split else 8} O", names)
    assert load_workload(path).sharding == Sharding(**split)


def test_inspect_counts_the_samples_of_replicas_and_not_of_ranks(tmp_path):
    groups = [{"name": "1", "ranks": [0, 1], "axis": "tp"}]
    run = inspect(read_trace(write(tmp_path, Job(ddp=True, world=8, collective_us=10), batch=32, groups=groups)))
    assert run.samples_per_step == 4 * 32


def test_experts_gradients_are_averaged_only_among_their_copies(tmp_path):
    workload = load_workload(acted(tmp_path, STYLES["experts"][0])[0])
    assert [gradient.axis for gradient in workload.gradients] == ["expert_dp", "dp"]


def test_a_stages_wait_for_its_neighbours_stays_in_its_step(tmp_path):
    path, _ = acted(tmp_path, STYLES["pipeline"][0])
    # Four layers of 3 ms, the optimiser, and the 5 ms that a receive waited beyond its transfer.
    assert load_workload(path).compute_s == pytest.approx(0.018, rel=0.01)


def test_folded_passes_take_as_long_as_the_traced_ones_and_frozen_weights_show_in_the_gathers(tmp_path):
    job = job_of(acted(tmp_path, STYLES["FSDP, accumulation"][0])[0], WORLD)
    assert predict(job, with_interval=False).breakdown.compute_s == pytest.approx(4 * 0.009 + 0.001, rel=0.06)
    (tmp_path / "frozen").mkdir()
    assert load_workload(acted(tmp_path / "frozen", STYLES["FSDP, frozen units"][0])[0]).weight_bytes == 27 * WEIGHT


def test_what_differs_is_said(tmp_path):
    path, _ = acted(tmp_path, "F F B B O")
    assert "a simulated step sends 2.1 MB by all-reduce where the trace has nothing" in simulated(path, 64)[1]
    path, _ = acted(tmp_path, FSDP_PASS + "O")
    assert "3.15 MB by all-gather where the trace has 6.29 MB" in simulated(path, WORLD, zero_stage=2)[1]


def test_every_real_trace_sends_its_traced_bytes(data):
    checked = 0
    for path in [*(data / "traces/kineto").iterdir(), *(data / "traces/chakra").iterdir()]:
        try:
            traced = load_workload(path).traced
        except InputError:
            continue
        if traced.ranks > 1:
            sent, notes = simulated(path, traced.ranks)
            assert sent == pytest.approx(dict(traced.sent), rel=0.001), path.name
            assert "At the traced size" not in notes
            checked += 1
    assert checked >= 5


def step_of(case, topology, nodes, **settings):
    return traincast.predict(str(CASES / f"{case}.json.gz"), topology, [nodes], settings).iloc[0]


@pytest.mark.parametrize("passes", [1, 4])
def test_step_marks_inside_an_iteration_change_no_prediction(passes):
    control, moved = (
        step_of(case, "dgx-a100", 1, strategy="fsdp", accumulation=passes, jitter=0, bookkeeping=0)
        for case in ("control", "marks_after_forward")
    )
    assert moved["step_s"] == pytest.approx(control["step_s"], rel=0.001)
    assert moved["step_s"] == pytest.approx(passes * 0.096, rel=0.05)


def test_a_sharded_optimiser_sends_its_gradients_and_weights_once(tmp_path):
    cluster = tmp_path / "cluster.yaml"
    cluster.write_text("node: {device: a100, devices: 1}\nnetwork: {shape: switch, link: ethernet-1g}")
    # Each rank sends half of 100 MB twice, at TCP's 119.5 MB/s.
    assert step_of("sharded_optimiser", str(cluster), 2)["step_s"] == pytest.approx(0.1 + 100 / 119.5, rel=0.05)


def test_tensor_parallel_ranks_are_not_replicas():
    assert step_of("tensor_parallel", "dgx-a100", 1, batch=32)["samples_per_s"] == pytest.approx(
        4 * 32 / 0.104, rel=0.05
    )


def test_frozen_weights_take_memory_and_fsdp_gathers_them(tmp_path):
    path = write(tmp_path, Job(), frozen_bytes=200 * WEIGHT)
    assert memory_of(job_of(path, 1)).parameters == 206 * WEIGHT
    assert simulated(path, 4, strategy="fsdp")[0] == pytest.approx(
        {"all-gather": 412 * WEIGHT, "reduce-scatter": 6 * WEIGHT}
    )


def test_ddps_options_are_the_traced_jobs(tmp_path):
    job = Job(ddp=True, world=2, collective_us=10)
    path = write(tmp_path, job, gradient_as_bucket_view=True, bucket_bytes=2**32)
    assert memory_of(job_of(path, 4)).buffers == 0
    assert memory_of(job_of(path, 4, gradient_as_bucket_view=False)).buffers == 6 * WEIGHT


def test_a_cpus_loader_and_noise_are_left_behind_on_a_gpu(tmp_path):
    noisy = {"unprofiled_compute_s": [0.01, 0.03, 0.015, 0.04], "batch": 32}
    path = write(tmp_path, Job(gpu=False, input_us=50_000), **noisy)
    on_cpu, moved = load_workload(path), load_workload(path, device="h100")
    assert on_cpu.input and on_cpu.jitter
    assert (moved.input, moved.jitter) == (None, None)
    assert "input pipeline and timing noise" in " ".join(moved.provenance.notes)
