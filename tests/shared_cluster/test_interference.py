import numpy as np
import pytest

import traincast
from shared_cluster.toys import SWITCH, THIN, experiment, save_toy
from traincast.errors import InputError
from traincast.studies.shared_cluster.interference import run_interference
from traincast.studies.sweeps.scaling import run_scaling
from traincast.workers import Options

# A ring of two sends the whole gradient each way: 1 s of compute, then 1 GB at 1 GB/s.
PAIR = [{"name": name, "workload": "loud.json", "nodes": 2} for name in "ab"]
ACROSS = [
    {"name": "a", "workload": "loud.json", "on_nodes": [0, 2]},
    {"name": "b", "workload": "loud.json", "on_nodes": [1, 3]},
]


def study(folder, **keys):
    return run_interference(experiment(folder, **{"topology": THIN} | keys))


def test_two_jobs_in_step_each_get_half_of_the_uplink(tmp_path):
    (layout,) = study(tmp_path, jobs=ACROSS, starts="together").layouts
    for job in layout.jobs:
        assert (job.alone.step_s, job.step_s, job.slowdown) == pytest.approx((1 + 1, 1 + 2, 1.5))
        assert 1 < job.slowdown_range[0] < 1.5 < job.slowdown_range[1]
        assert job.step_range[0] < 3 < job.step_range[1]
    assert {contended_link.link for contended_link in layout.contended_links} == {
        f"leaf {n}: uplinks, {way}" for n in (0, 1) for way in ("up", "down")
    }
    assert layout.contended_links[0].use == pytest.approx({"a": 1 / 3, "b": 1 / 3})
    assert layout.contended_links[0].demand == pytest.approx(2)


def test_staggered_jobs_lose_only_the_time_that_their_transfers_overlap(tmp_path):
    # A lead of d < 1 s stays as it is, and makes the step 3 - d. The four starts give leads of 1/4, 3/4, 3/4 and 1/4.
    expected_s = 1 / np.mean([1 / 2.75, 1 / 2.25])
    assert list(study(tmp_path, jobs=ACROSS).table()["step_s"]) == pytest.approx([expected_s] * 2)


def test_packing_keeps_jobs_off_the_uplink_that_spreading_makes_them_share(tmp_path):
    table = study(tmp_path, jobs=PAIR, starts="together", draws=6).table().set_index(["placement", "job"])
    assert list(table.loc["packed", "on_nodes"]) == ["0 1", "2 3"]
    assert list(table.loc["packed", "slowdown"]) == [1, 1]
    assert list(table.loc["spread", "slowdown"]) == pytest.approx([1.5, 1.5])
    assert list(table.loc["spread", "rivals"]) == ["b", "a"]
    drawn = table.drop(["packed", "spread"], level="placement")
    crosses = [len({int(node) // 2 for node in nodes.split()}) == 2 for nodes in drawn["on_nodes"]]
    assert len(drawn) == 12 and set(crosses) == {True, False}
    assert list(drawn["slowdown"]) == pytest.approx([1.5 if cross else 1 for cross in crosses])


@pytest.mark.parametrize("keys", [{"topology": SWITCH}, {"network.oversubscription": 1}])
def test_jobs_do_not_slow_each_other_on_a_network_that_does_not_block(tmp_path, keys):
    result = study(tmp_path, jobs=PAIR, **keys)
    assert set(result.table()["slowdown"]) == {1} and not any(layout.contended_links for layout in result.layouts)


def test_a_slow_job_feels_one_with_steps_fifty_times_shorter(tmp_path):
    # The fast job sends all the time, so the slow one's 1 GB takes 2 s.
    save_toy(tmp_path / "fast.json", 4 * 10**7, seconds=1e-6)
    jobs = [ACROSS[0], ACROSS[1] | {"workload": "fast.json"}]
    assert study(tmp_path, jobs=jobs, starts="together").table()["step_s"][0] == pytest.approx(3, rel=1e-3)


def test_one_job_alone_equals_its_scaling_study(tmp_path):
    keys = {"topology": "aws-p3", "placement": "packed"}
    ours = study(tmp_path, **keys, defaults={"library": "nccl"}, jobs=[{"workload": "vgg16", "nodes": 3}]).table()
    scaling = experiment(tmp_path, **keys, workloads=["vgg16"], sweep={"nodes": [3]})
    scaling.data.pop("defaults")
    theirs = run_scaling(scaling, Options(workers=1))[1].table
    for column in ("step_s", "low_step_s", "high_step_s", "samples_per_s", "basis"):
        assert list(ours[column]) == list(theirs[column])


def test_jobs_that_share_a_cluster_each_keep_their_own_software(tmp_path):
    network = {"network.shape": "leaf-spine", "network.nodes_per_leaf": 4, "network.oversubscription": 8}
    jobs = [
        {"name": "ps", "workload": "vgg16", "strategy": "parameter-server", "on_nodes": [0, 1, 4, 5]},
        {"name": "ddp", "workload": "vgg16", "strategy": "ddp", "on_nodes": [2, 3, 6, 7]},
    ]
    keys = {"topology": "aws-p3", "nodes": 8, "defaults": {"library": "nccl"}} | network
    table, swapped = (study(tmp_path, **keys, jobs=order).table().set_index("job") for order in (jobs, jobs[::-1]))
    # Either job has two nodes under each of two leaves, whose uplinks carry half of one NIC's rate.
    alone = network | {"network.nodes_per_leaf": 2, "network.oversubscription": 4}
    for job in jobs:
        predicted = traincast.predict("vgg16", "aws-p3", 4, alone | {"strategy": job["strategy"]})
        assert table.loc[job["name"], "alone_step_s"] == pytest.approx(predicted["step_s"][0])
        assert table.loc[job["name"], "slowdown"] == pytest.approx(swapped.loc[job["name"], "slowdown"], rel=0.05)
    assert table["slowdown"].max() > 1.05


def test_extra_nodes_take_nodes_of_their_own(tmp_path):
    served = PAIR[0] | {"strategy": "parameter-server", "server_placement": "dedicated", "servers": 1}
    assert list(study(tmp_path, jobs=[served, PAIR[1]], placements="packed").table()["on_nodes"]) == ["0 1", "3 4"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"jobs": [PAIR[0] | {"nodes": 5}], "nodes": 4}, r"study.yaml:\d+: nodes: the job is larger than the cluster"),
        ({"jobs": PAIR, "nodes": 3}, "together they need 4 nodes, and the cluster has 3"),
        ({"jobs": [ACROSS[0], ACROSS[1] | {"on_nodes": [1, 2]}]}, "node 2 is given twice"),
        ({"jobs": ACROSS, "nodes": 3}, "the cluster's nodes are 0 to 2"),
        ({"jobs": [PAIR[0], PAIR[0]]}, '"a" is also the name of the job at'),
        ({"jobs": [PAIR[0] | {"node": 2}]}, 'did you mean "nodes"'),
        ({"jobs": [PAIR[0] | {"devices_per_node": 2}]}, "a node has 1 device"),
        ({"jobs": [PAIR[0], PAIR[1] | {"library": "gloo"}]}, "gloo and on NCCL"),
        ({"jobs": PAIR, "batch": 4}, 'under "defaults"'),
    ],
)
def test_faults_name_their_cause(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        study(tmp_path, **keys)
