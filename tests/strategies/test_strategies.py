"""Each strategy's options, on steps that can be timed by hand.

Unless a test says otherwise: forward takes 0.1 s, backward 0.2 s in equal layers, and a NIC moves 1 GB/s. An
all-reduce on two nodes then takes 1 ms for each MB.
"""

import pytest
from msgspec.structs import replace

from reference import cases
from reference.cases import MB, layers, program, step_s, topology
from traincast.config.settings import Settings
from traincast.engine.breakdown import busiest_links
from traincast.engine.scale_factors import NOMINAL
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.strategies.buckets import ddp_buckets
from traincast.strategies.build import place
from traincast.units import MIB
from traincast.workloads.load import load_workload
from traincast.workloads.workload import Gradient, Traced

SWITCH = topology()
LIGHT, HEAVY = layers([30 * MB] * 4), layers([100 * MB] * 4)  # the network keeps up with backward, or falls behind


def near(seconds):
    """Within what the modelled copies add."""
    return pytest.approx(seconds, rel=0.015)


def sizes(planned, operation=None):
    sent = [transfer for _, transfer, count in planned.traffic for _ in range(round(count))]
    return [transfer.bytes for transfer in sent if operation in (None, transfer.operation)]


def test_ddp_forms_the_buckets_that_pytorch_formed_for_resnet50():
    planned = program(load_workload("resnet50"), SWITCH, 2)
    assert sizes(planned, "all-reduce") == [8_196_000, 31_502_336, 26_255_360, 26_550_272, 9_724_160]
    assert sizes(planned, "broadcast") == [212_480 + 424]
    assert not sizes(program(load_workload("resnet50"), SWITCH, 2, broadcast_buffers=False), "broadcast")


def test_each_dtype_fills_buckets_of_its_own():
    gradients = [Gradient(6, at, dtype=["float32", "float16"][at % 2]) for at in range(5)]
    assert [(one.bytes, one.ready_at) for one in ddp_buckets(gradients, 10)] == [(12, 3), (12, 4), (6, 5)]


@pytest.mark.parametrize(
    ("workload", "settings", "expected"),
    [
        (LIGHT, {}, 0.3 + 0.03),  # only the last bucket is exposed
        (HEAVY, {}, 0.15 + 0.4),  # the wire is busy from the first gradient on
        (LIGHT, {"overlap": False}, 0.3 + 0.12),
        (LIGHT, {"bucket_size": "50 MB"}, 0.3 + 0.06),
        (LIGHT, {"bucket_size": "1 GB"}, 0.3 + 0.12),
        (HEAVY, {"accumulation": 3}, 2 * 0.3 + 0.55),
        (LIGHT, {"overlap_slowdown": 1.5}, 0.33 + 3 * 0.03 * (1 - 1 / 1.5)),  # three buckets run beside backward
    ],
)
def test_ddp_hides_what_backward_leaves_time_for(workload, settings, expected):
    assert step_s(workload, SWITCH, 2, **settings) == pytest.approx(expected)


@pytest.mark.parametrize(("compression", "share"), [("fp16", 1 / 2), ("bf16", 1 / 2), (10, 1 / 10)])
@pytest.mark.parametrize("strategy", ["ddp", "horovod", "parameter-server", "byteps"])
def test_compression_shrinks_what_is_sent(strategy, compression, share):
    whole, less = (
        sum(sizes(program(HEAVY, SWITCH, 2, strategy=strategy, compression=c))) for c in ("none", compression)
    )
    assert less == pytest.approx(whole * share)


def test_bucket_views_save_the_copy_back():
    workload = replace(LIGHT, traced=Traced("ddp", copy_in_s=0.004, copy_out_s=0.008))
    assert step_s(workload, SWITCH, 1) == pytest.approx(0.312)
    assert step_s(workload, SWITCH, 1, gradient_as_bucket_view=True) == pytest.approx(0.304)


def test_a_traced_overlap_slowdown_is_put_back_for_the_library_that_caused_it():
    workload = replace(LIGHT, traced=replace(LIGHT.traced, overlap_slowdown=1.22))
    assert program(workload, SWITCH, 2, library="nccl").overlap_slowdown == pytest.approx(0.22)
    assert program(workload, SWITCH, 2, library="nccl", overlap_slowdown=1).overlap_slowdown == 0
    assert program(workload, SWITCH, 2, library="nccl", strategy="byteps").overlap_slowdown is None
    assert program(workload, SWITCH, 2, library="gloo").overlap_slowdown == 0


def test_traced_buckets_stay_unless_another_size_is_asked_for():
    workload = replace(HEAVY, gradients_are_buckets=True)
    assert sizes(program(workload, SWITCH, 2)) == [100 * MB] * 4
    smaller = program(workload, SWITCH, 2, bucket_size="10 MB")
    assert sum(sizes(smaller)) == 400 * MB
    assert max(sizes(smaller)) < 10 * MB + MIB
    assert "holds only bucket sizes" in smaller.notes[0]


@pytest.mark.parametrize("strategy", ["ddp", "horovod", "parameter-server"])
def test_a_large_model_known_only_by_its_buckets_can_be_cut_up(strategy):
    workload = layers([30 * cases.GB] * 4, gradients_are_buckets=True)
    sent = sizes(program(workload, SWITCH, 2, strategy=strategy, bucket_size="100 MB"))
    assert sum(sent) == 120 * cases.GB * (2 if strategy == "parameter-server" else 1)


@pytest.mark.parametrize(
    ("settings", "groups"),
    [
        ({}, [30] * 4),  # gradients are 50 ms apart, and a cycle is 1 ms
        ({"cycle_time": "110 ms"}, [60, 60]),  # ready at 150, 200 | 250, 300 ms
        ({"cycle_time": "1 s", "fusion_threshold": "90 MB"}, [90, 30]),  # a group may reach the threshold
        ({"cycle_time": "1 s", "fusion_threshold": "89 MB"}, [60, 60]),  # and never passes it
        ({"cycle_time": "1 s", "fusion_threshold": 0}, [30] * 4),
        ({"overlap": False}, [120]),
    ],
)
def test_horovod_fuses_what_is_ready_in_one_cycle(settings, groups):
    assert sizes(program(LIGHT, SWITCH, 2, strategy="horovod", **settings)) == [size * MB for size in groups]


def test_horovod_waits_half_a_cycle_on_average():
    assert step_s(LIGHT, SWITCH, 2, strategy="horovod", cycle_time="20 ms") == pytest.approx(0.3 + 0.01 + 0.03)


@pytest.mark.parametrize(
    ("settings", "wire_s"),
    [
        ({"servers": 1}, 2 * 3 * 0.1),  # three workers push to the fourth, then pull
        ({"servers": 1, "server_placement": "dedicated"}, 2 * 4 * 0.1),
        ({"servers": 4}, 2 * 3 * 0.1),  # more servers do not help one whole variable
    ],
)
def test_a_whole_variable_queues_at_its_server(settings, wire_s):
    assert step_s(layers([100 * MB]), SWITCH, 4, strategy="parameter-server", **settings) == pytest.approx(0.3 + wire_s)


def test_partitions_spread_over_the_servers_and_pulls_overlap_pushes():
    """BytePS's claim: with as many dedicated servers as workers, a NIC carries the model once in each direction."""
    big = layers([1000 * MB])
    assert step_s(big, SWITCH, 4, strategy="byteps", server_placement="dedicated") == near(0.3 + 1)
    assert step_s(big, SWITCH, 4, strategy="parameter-server", partitioned=True) == near(0.3 + 2 * 3 / 4)


def test_byteps_says_when_its_default_partitions_could_not_spread_so_evenly():
    assert not program(LIGHT, SWITCH, 4, strategy="byteps").notes
    assert "partitions smaller than" in program(LIGHT, SWITCH, 64, strategy="byteps").notes[0]


def test_local_aggregation_sends_once_for_each_node():
    nodes, one = topology(cases.NVSWITCH_FOUR | {"nics": 1}), layers([100 * MB])
    options = {"strategy": "parameter-server", "servers": 1}
    assert step_s(one, nodes, 2, **options) == pytest.approx(0.3 + 2 * 0.1)
    assert step_s(one, nodes, 2, local_aggregation=False, **options) == pytest.approx(0.3 + 2 * 4 * 0.1)


def test_a_server_in_host_memory_is_reached_over_shared_pcie():
    seconds = step_s(
        layers([600 * MB]), topology(cases.PCIE_SERVER), 1, strategy="parameter-server", server_placement="host"
    )
    assert seconds == pytest.approx(0.3 + 2 * 0.6 / (12 / 2))


def test_asynchronous_workers_do_not_wait_for_a_slow_one():
    nodes, tiny = topology(more={"slow_nodes": {"node": 1, "slowdown": 3}}), layers([1000])
    assert step_s(tiny, nodes, 4, strategy="parameter-server") == near(0.9)
    assert step_s(tiny, nodes, 4, strategy="parameter-server", synchronous=False) == near(4 / (3 / 0.3 + 1 / 0.9))


def test_vgg16s_largest_layer_overloads_one_server():
    vgg16, fc6 = load_workload("vgg16"), 25088 * 4096 * 4
    options = {"strategy": "parameter-server", "server_placement": "dedicated"}
    eight, many = (simulate(program(vgg16, SWITCH, 8, servers=servers, **options)) for servers in (8, 30))
    assert "is overloaded" in eight.program.notes[0]
    assert "411 MB" in eight.program.notes[0]
    assert min(eight.step_s, many.step_s) > 2 * 8 * fc6 / cases.GB
    busiest = busiest_links(eight, NOMINAL)[0]
    assert busiest.kind == "nic"
    assert int(busiest.name.split(":")[0].removeprefix("node ")) >= 8  # a server's
    assert step_s(vgg16, SWITCH, 8, servers=8, partitioned=True, **options) < eight.step_s / 5


@pytest.mark.parametrize(("stage", "gathers"), [(1, 1), (2, 1), (3, 2)])
def test_zero_moves_what_ddp_does_and_half_as_much_again_at_stage_3(stage, gathers):
    planned = program(HEAVY, SWITCH, 4, strategy="fsdp", zero_stage=stage)
    assert sizes(planned, "reduce-scatter") == [100 * MB] * 4
    assert sizes(planned, "all-gather") == [100 * MB] * 4 * gathers


@pytest.mark.parametrize(("stage", "gathers", "scatters"), [(1, 1, 1), (2, 1, 3), (3, 6, 3)])
def test_what_is_sharded_is_sent_again_for_each_accumulated_pass(stage, gathers, scatters):
    planned = program(HEAVY, SWITCH, 4, strategy="fsdp", zero_stage=stage, accumulation=3)
    assert (len(sizes(planned, "all-gather")), len(sizes(planned, "reduce-scatter"))) == (4 * gathers, 4 * scatters)


def test_prefetch_hides_all_but_the_first_gather_of_each_pass():
    each_s = 0.03 / 2  # a gather, or a reduce-scatter, of one layer
    assert step_s(LIGHT, SWITCH, 2, strategy="fsdp", overlap=False) == near(0.3 + 12 * each_s)
    assert step_s(LIGHT, SWITCH, 2, strategy="fsdp") == near(0.3 + 3 * each_s)  # and the last reduce-scatter
    # Without it each gather is exposed, and in backward also the reduce-scatter that it queues behind.
    assert step_s(LIGHT, SWITCH, 2, strategy="fsdp", prefetch=0) == near(0.3 + 12 * each_s)


def test_hybrid_sharding_sends_only_shards_between_nodes():
    nodes, one = topology(cases.NVSWITCH_FOUR | {"nics": 1}), layers([100 * MB])
    assert sizes(program(one, nodes, 2, strategy="fsdp", shard_nodes=1), "all-reduce") == [25 * MB]
    assert step_s(one, nodes, 2, strategy="fsdp", shard_nodes=1) == near(0.3 + 4 * 0.025)  # four share the NIC
    assert step_s(one, nodes, 2, strategy="fsdp") == near(0.3 + 3 * 0.1 * 7 / 8)


def test_a_sharded_optimiser_updates_one_shard_however_it_was_traced():
    whole = layers([1000], optimizer_s=0.4)
    on_two = layers([1000], optimizer_s=0.2, traced=Traced("fsdp", ranks=2))
    for workload in (whole, on_two):
        assert [step_s(workload, SWITCH, nodes, strategy="fsdp") for nodes in (1, 2, 8)] == near([0.7, 0.5, 0.35])
        assert step_s(workload, SWITCH, 8, strategy="ddp") == near(0.7)


def test_an_algorithm_that_is_never_used_is_pointed_out():
    assert "applies to none" in program(LIGHT, SWITCH, 4, strategy="fsdp", algorithm="tree").notes[0]
    assert not program(LIGHT, SWITCH, 4, algorithm="tree", library="nccl").notes


@pytest.mark.parametrize(
    ("nodes", "settings", "cause"),
    [
        (3, {"strategy": "fsdp", "shard_nodes": 2}, "3 nodes cannot be divided into groups of 2"),
        (2, {"strategy": "parameter-server", "server_placement": "host"}, "host is for one node"),
        (3, {"strategy": "byteps", "server_placement": "dedicated"}, "has 4 nodes, and 6 were asked for"),
        (2, {"input_samples_per_s": 100}, "needs the batch size"),
        (1, {"library": "gloo", "algorithm": "nvls"}, "nvls needs"),
    ],
)
def test_an_impossible_job_is_refused(nodes, settings, cause):
    with pytest.raises(InputError, match=cause):
        program(LIGHT, topology(cases.DGX_H100, nodes=4), nodes, **settings)


def test_more_devices_than_a_node_has_are_refused():
    with pytest.raises(InputError, match="a node has 8 devices, and 9 were asked for"):
        place(LIGHT, Settings(), topology(cases.DGX1), 1, 9)
