"""Jobs on several kinds of node, across sites, and under local SGD."""

from pathlib import Path

import pytest

from traincast.engine.simulate import simulate, transfer_s
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.network.load import topology_document
from traincast.predict.case import case_of
from traincast.predict.caveats import caveats
from traincast.predict.request import Request, predict_row
from traincast.strategies.build import build_program, host_memory_of, memory_of

FILES = Path(__file__).parents[1] / "network/files"
MIXED, TWO_SITES = str(FILES / "mixed.yaml"), str(FILES / "two_sites.yaml")
LLAMA = "llama-3-8b:layers=8"


def case(topology, workload=LLAMA, **settings):
    given = {"nodes": 8, "jitter": 0} | ({"sequence": 4096} if workload == LLAMA else {}) | settings
    values = Document({key.replace("__", "."): value for key, value in given.items()}, "test")
    return case_of((workload,), topology_document(topology), values)


def step_s(*arguments, **settings):
    return simulate(build_program(case(*arguments, **settings).job())).step_s


def notes(*arguments, **settings):
    return " ".join(predict_row(Request(case(*arguments, **settings)))[0].notes)


def two_speeds(slowdown):
    return [{"count": 4}, {"count": 4, "slowdown": slowdown}]


LAYOUTS = [
    {},
    {"tp": 4, "accumulation": 6},
    {"strategy": "fsdp", "accumulation": 4},
    {"strategy": "horovod"},
    {"strategy": "byteps"},
    {"pp": 4, "tp": 2},
    {"strategy": "local-sgd"},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_groups_of_like_nodes_take_as_long_as_one_kind(layout):
    halves = [{"count": 4}, {"count": 4}]
    assert step_s("dgx-h100", node_groups=halves, **layout) == pytest.approx(step_s("dgx-h100", **layout), rel=0.01)


@pytest.mark.parametrize("layout", [one for one in LAYOUTS if "pp" not in one], ids=str)
def test_with_equal_work_the_slowest_gpus_set_the_pace(layout):
    assert step_s(MIXED, **layout) == pytest.approx(step_s("dgx-a100", device="a100-80gb", **layout), rel=0.02)


def test_each_group_is_a_class_whose_own_exchanges_run_on_its_own_links():
    program = build_program(case(MIXED, tp=8).job(), fold=False)
    assert [(one.name, one.ranks) for one in program.classes] == [
        ("h100, ranks 0 to 31", 32),
        ("a100-80gb, ranks 32 to 63", 32),
    ]
    new, old = (transfer_s(one.streams["tp communication"][0].transfer)[0] for one in program.classes)
    assert old > 1.2 * new


def test_balanced_replicas_take_micro_batches_in_proportion_to_their_speed():
    groups = [{"count": 2}, {"count": 2, "slowdown": 3}]
    settings = {"nodes": 4, "node_groups": groups, "batch": 1, "global_batch": 32 * 16}
    job = case("dgx-h100", balance_work=True, **settings).job()
    assert ([part.config.accumulation for part in job.parts], job.samples) == ([24, 8], 32 * 16)
    # 16 micro-batches at a third of the speed, against 24 at full speed.
    assert step_s("dgx-h100", balance_work=True, **settings) / step_s("dgx-h100", **settings) == pytest.approx(
        24 / 48, rel=0.03
    )


def test_replicas_that_gather_weights_together_take_larger_micro_batches_and_equally_many():
    job = case("dgx-h100", node_groups=two_speeds(2), strategy="fsdp", batch=6, accumulation=2, balance_work=True).job()
    assert [(part.workload.batch, part.config.accumulation) for part in job.parts] == [(8, 2), (4, 2)]


def test_one_sample_each_cannot_be_shared_out_so_faster_gpus_take_more_unless_the_global_batch_is_set():
    assert case("dgx-h100", node_groups=two_speeds(2.2), balance_work=True).job().samples == 32 * 2 + 32
    assert case(MIXED, balance_work=True, global_batch=64).job().samples == 64
    assert "found no better split" in notes(MIXED, balance_work=True, global_batch=64)


def test_a_balanced_pipeline_gives_faster_stages_more_layers():
    settings = {"workload": "llama-3-8b", "sequence": 4096, "pp": 2, "accumulation": 16}
    new, old = (len(chunk.blocks) for chunk in case(MIXED, balance_work=True, **settings).job().chunks)
    assert new > 2 * old
    assert step_s(MIXED, balance_work=True, **settings) < 0.7 * step_s(MIXED, **settings)


def test_memory_is_checked_for_each_kind_of_gpu():
    groups = [{"count": 4}, {"count": 4, "extends": "dgx-a100"}]
    large = {"workload": "llama-3-8b", "sequence": 2048, "node_groups": groups}
    both, new = case("dgx-h100", **large), case("dgx-h100", **large, nodes=4)
    assert (new.fits(new.job()), both.fits(both.job()), both.device(both.job()).name) == (True, False, "a100")


def test_nodes_of_unequal_size_give_all_their_gpus_to_replicas_but_not_to_a_pipeline():
    groups = [{"count": 2}, {"count": 2, "node": {"devices": 4, "nics": 4}}]
    job = case("dgx-h100", nodes=4, node_groups=groups, tp=2).job()
    assert (job.samples, [one.ranks for one in build_program(job).classes]) == (12, [16, 8])
    with pytest.raises(InputError, match="set devices_per_node to 4"):
        case("dgx-h100", nodes=4, node_groups=groups, pp=2).job()


def test_the_result_says_when_to_leave_nodes_out_and_what_the_framework_cannot_launch():
    assert "times as fast on 4 h100 nodes alone (--nodes 4 --set only=h100)" in notes(MIXED)
    assert "as fast on siteA's 4 nodes alone" in notes(TWO_SITES)
    balanced = notes(MIXED, balance_work=True, accumulation=8)
    assert "megatron cannot launch this uneven split" in balanced
    assert "Leave nodes out" not in balanced
    assert "cannot launch" not in notes(MIXED, "resnet50", balance_work=True)


def crossing(**settings):
    program = build_program(case(TWO_SITES, **settings).job())
    return {task.serves for task, transfer, _ in program.traffic if transfer.longest_delay_s}


def test_the_lighter_of_pipeline_and_replicas_crosses_between_sites():
    assert crossing(tp=4, pp=2, accumulation=4) == {"pp"}
    assert crossing(tp=4, pp=2, accumulation=64, lora_rank=8, framework="megatron-bridge") == {"dp"}


def test_local_sgd_adds_to_one_sites_step_its_share_of_the_averaging():
    settings = {"workload": "resnet50", "network__window": "1 GiB", "strategy": "local-sgd"}
    alone_s = step_s(TWO_SITES, "resnet50", nodes=4)
    # A ring of 64 sends twice the 25.6 million fp32 weights over 10 Gbit/s, and crosses 3.5 times on the way.
    averaging_s = 2 * 63 / 64 * 25.56e6 * 4 / (0.92 * 10e9 / 8) + 3.5 * 0.030
    for every in (1, 10):
        extra_s = step_s(TWO_SITES, sync_every=every, algorithm="ring", **settings) - alone_s
        assert extra_s == pytest.approx(averaging_s / every, rel=0.08)
    assert (
        step_s(TWO_SITES, sync_every=1, compression=4, **settings) < step_s(TWO_SITES, sync_every=1, **settings) - 0.1
    )


def test_local_sgd_keeps_two_more_fp32_copies_and_says_that_convergence_is_not_modelled():
    plain, local = (memory_of(case(TWO_SITES, "resnet50", strategy=name).job()) for name in ("ddp", "local-sgd"))
    assert local.total - plain.total == pytest.approx(2 * 4 * 25.56e6, rel=0.01)
    assert "Convergence is not modelled" in notes(TWO_SITES, strategy="local-sgd")


def test_an_island_of_local_sgd_offloads_only_each_gpus_shard():
    settings = {"nodes": 1, "framework": "deepspeed", "zero_stage": 2, "offload": "optimizer"}
    plain, local = (case("dgx-h100", strategy=name, **settings).job() for name in ("fsdp", "local-sgd"))
    assert host_memory_of(local) == pytest.approx(host_memory_of(plain))
    assert simulate(build_program(local)).step_s == pytest.approx(simulate(build_program(plain)).step_s, rel=0.01)


def test_settings_that_change_nothing_are_named():
    assert step_s(TWO_SITES, "resnet50", sync_every=50) == step_s(TWO_SITES, "resnet50")
    assert "sync_every has no effect with ddp" in caveats([case(TWO_SITES, "resnet50", sync_every=50)])[0]
    assert "balance_work has no effect" in caveats([case(TWO_SITES, balance_work=True)])[0]
    assert not caveats([case(TWO_SITES, strategy="local-sgd", sync_every=50, zero_stage=3)])
