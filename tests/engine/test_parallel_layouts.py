"""Tensor, pipeline and data parallelism together: against the per-message reference, and folded against spelt out."""

import itertools

import numpy as np
import pytest

from reference import cases
from reference.cases import MB, topology
from reference.messages import Network
from reference.parallel import one_f_one_b, split_layers
from traincast.collectives.mesh import Mesh, Stride, group_of
from traincast.config.settings import Settings
from traincast.engine.breakdown import break_down
from traincast.engine.program import DEVICE, After, Program, RankClass, Task
from traincast.engine.scale_factors import NOMINAL
from traincast.engine.simulate import DeadlockError, simulate
from traincast.files.document import Document
from traincast.strategies.build import build_program, place
from traincast.studies.sizes import requests_of

THIN = {"shape": "leaf-spine", "nodes_per_leaf": 2, "oversubscription": 4}
LAYOUTS = [(tp, pp, dp) for tp, pp, dp in itertools.product((1, 2, 4), (1, 2, 4), (1, 2)) if 4 <= tp * pp * dp <= 16]


@pytest.mark.parametrize(("tp", "pp", "dp"), LAYOUTS)
@pytest.mark.parametrize("network", [{}, THIN], ids=["switch", "oversubscribed"])
def test_small_layouts_agree_with_the_per_message_reference(tp, pp, dp, network):
    workload = split_layers(4, tp, 2 * MB, 30 * MB)
    settings = Settings(library="ideal", pp=pp, accumulation=6, bucket_size="1 MB", gradient_as_bucket_view=True)
    job = place(workload, settings, topology(cases.NVSWITCH_PAIR, **network), tp * pp * dp // 2)
    expected = one_f_one_b(Network(job.allocation.cluster), workload, job.ranks, pp, 6)
    assert simulate(build_program(job)).step_s == pytest.approx(expected, rel=0.05)


def job_of(model, nodes, **values):
    return requests_of((model,), "dgx-h100", [nodes], Document(values, "test"))[0].case.job()


SMALL = "llama-3-8b:layers=8"
JOBS = [
    (SMALL, 1, {"tp": 8, "accumulation": 5}),
    (SMALL, 2, {"tp": 2, "accumulation": 5, "tp_overlap": True}),
    (SMALL, 2, {"accumulation": 6}),
    (SMALL, 2, {"tp": 16, "accumulation": 3, "sequence": 512}),
    (SMALL, 4, {"tp": 4, "pp": 4, "accumulation": 27}),
    (SMALL, 4, {"tp": 4, "pp": 2, "virtual_stages": 2, "accumulation": 14, "recompute": "full"}),
    (SMALL, 2, {"cp": 4, "pp": 2, "accumulation": 12, "zero_stage": 3}),
    (SMALL, 2, {"tp": 2, "pp": 4, "schedule": "zb-2p", "accumulation": 24}),
    (SMALL, 2, {"tp": 2, "pp": 4, "schedule": "zb-v", "accumulation": 24}),
    (SMALL, 2, {"pp": 4, "schedule": "gpipe", "accumulation": 20}),
    ("gpt-350m:layers=8", 1, {"tp": 2, "pp": 4, "batch": 1, "accumulation": 20, "sequence": 256}),  # bound by the host
    ("mixtral-8x7b:layers=4", 4, {"ep": 8, "pp": 2, "accumulation": 12, "sequence": 4096}),
]


@pytest.mark.parametrize(("model", "nodes", "values"), JOBS)
def test_folding_repeats_keeps_the_step_and_its_parts_add_up(model, nodes, values):
    job = job_of(model, nodes, **values)
    folded, whole = build_program(job), build_program(job, fold=False)
    result = simulate(folded, record=True)
    assert result.step_s == pytest.approx(simulate(whole).step_s, rel=0.02)
    assert max(one.device_s for one in folded.classes) == pytest.approx(max(one.device_s for one in whole.classes))
    parts = break_down(result, NOMINAL)
    own = [parts.compute_s, parts.copy_s, parts.straggler_s, parts.input_s, parts.host_s, parts.bubble_s]
    assert sum(own) + parts.exposed_comm_s == pytest.approx(result.step_s)
    if not values.get("schedule", "").startswith("zb"):
        assert (parts.bubble_s > 1e-9) == ("pp" in values)


def test_more_micro_batches_add_no_tasks():
    def tasks(accumulation, **values):
        program = build_program(job_of(SMALL, 2, accumulation=accumulation, **values))
        return sum(len(stream) for one in program.classes for stream in one.streams.values())

    assert tasks(4, strategy="fsdp") == tasks(1000, strategy="fsdp")
    assert tasks(16, tp=4, pp=4) == tasks(1000, tp=4, pp=4)


@pytest.mark.parametrize("axis", ["tp", "cp", "dp", "pp", "ep", "expert_tp", "expert_dp", "world"])
@pytest.mark.parametrize("per_node", [1, 4, 8])
def test_an_axis_is_the_groups_that_megatron_forms(axis, per_node):
    dense, sparse = np.arange(64).reshape(2, 4, 2, 4), np.arange(64).reshape(2, 2, 8, 2)  # the last index is fastest
    expected = {
        "tp": dense.reshape(-1, 4),
        "cp": dense.transpose(0, 1, 3, 2).reshape(-1, 2),
        "dp": dense.transpose(0, 3, 1, 2).reshape(-1, 8),
        "pp": dense.transpose(1, 2, 3, 0).reshape(-1, 2),
        "expert_tp": sparse.reshape(-1, 2),
        "ep": sparse.transpose(0, 1, 3, 2).reshape(-1, 8),
        "expert_dp": sparse.transpose(0, 2, 3, 1).reshape(-1, 2),
        "world": dense.reshape(1, -1),
    }[axis].tolist()
    stride = Mesh(64, tp=4, cp=2, pp=2, ep=8, expert_tp=2).stride(axis)
    group = group_of(np.arange(64 // per_node), per_node, range(64), stride)
    found = [
        [node * per_node + at for node in row for at in own]
        for row in group.nodes.tolist()
        for own in group.device_sets
    ]
    assert sorted(found) == sorted(expected)
    assert [list(stride.members(ranks[-1])) for ranks in expected] == expected


def test_a_group_that_straddles_nodes_unevenly_crosses_the_network_and_is_pointed_out():
    assert group_of(np.arange(3), 8, range(12), Stride(3, 4)).nodes.tolist() == [[0, 1]]
    assert any("straddle" in note for note in build_program(job_of(SMALL, 3, tp=4, pp=2)).notes)


def test_a_deadlock_names_the_task_that_waits():
    first = RankClass("stage 0", 1, {DEVICE: (Task("mine", "forward", 1.0, after=(After("yours", owner="stage 1"),)),)})
    second = RankClass(
        "stage 1", 1, {DEVICE: (Task("yours", "forward", 1.0, after=(After("mine", owner="stage 0"),)),)}
    )
    with pytest.raises(DeadlockError, match=r'"mine" \(stage 0, device\) waits for "yours" \(stage 1\)'):
        simulate(Program((first, second)))
