"""Machines of different sizes, and ways of paying, in one study."""

import pytest

import traincast
from traincast.errors import InputError

JOB = {"study": "plan", "workloads": "gpt-1.3b", "sequence": 1024, "global_batch": 16, "tokens": "10B"}
TOY = {"study": "plan", "samples": 1e7, "max_global_batch": 640, "batch": 10, "strategy": "ddp"}
OURS = {"name": "ours", "topology": "dgx1-v100", "nodes": 1}
CLOUD = {"topology": "aws-p3", "nodes": 4}


def test_each_machine_has_its_own_size_price_and_best_layout(study):
    machines = [
        {"topology": "dgx-a100", "nodes": 2, "node.price_per_hour": 12},
        {"topology": "dgx-h100", "nodes": 1, "node.price_per_hour": 40},
    ]
    results = study(**JOB, sweep={"machine": machines})
    assert results.table["machine"].tolist() == ["2 x dgx-a100", "1 x dgx-h100"]
    assert results.table["cost_per_hour"].tolist() == [24, 40]
    for one, row in zip(machines, results.table.to_dict("records"), strict=True):
        best = traincast.plan("gpt-1.3b", one["topology"], one["nodes"], 16, sequence=1024, top=1).iloc[0]
        assert row["step_s"] == best["step_s"]
        assert f"\n  {row['machine']}  " in results.summary


def test_a_machine_without_a_size_is_tried_at_each(study):
    table = study(**TOY, max_nodes=4, sweep={"machine": [CLOUD, {"topology": "aws-p3dn"}]}).table
    assert table[["machine", "nodes"]].to_numpy().tolist() == [
        ["4 x aws-p3", 4],
        *(["aws-p3dn", n] for n in (1, 2, 3, 4)),
    ]


def test_a_machine_that_cannot_run_keeps_its_row(study):
    keys = {"study": "plan", "samples": 1e7, "global_batch": 320, "batch": 10, "strategy": "ddp"}
    summary = study(**keys, sweep={"machine": [CLOUD, CLOUD | {"nodes": 3}]}).summary
    assert summary.startswith("Rent 4 x aws-p3") and "3 x aws-p3  Cannot run" in summary


def test_a_scaling_study_compares_machines_at_their_own_sizes(study):
    results = study(sweep={"machine": [CLOUD, {"topology": "aws-p3dn", "nodes": 2}]})
    assert results.table["nodes"].tolist() == [4, 2]
    assert "4 x aws-p3" in results.summary.splitlines()[0] and "2 x aws-p3dn" in results.summary.splitlines()[0]


@pytest.mark.parametrize("owned", [{"pricing": "own"}, {"node.price_per_hour": 0}])
def test_a_server_that_is_owned_is_used_and_not_rented(study, tmp_path, owned):
    machines = {"machine": [OURS | owned, CLOUD]}
    results = study(tmp_path / "out", **TOY, sweep=machines)
    assert results.summary.startswith("Use 1 x ours: training on 10 million samples takes about")
    hurried = study(**TOY, deadline=f"{results.table['train_s'].mean()} s", sweep=machines)
    assert hurried.summary.startswith("Rent 4 x aws-p3")


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"machine": [CLOUD], "nodes": [1, 2]}, "nodes: is swept and also set for a machine"),
        ({"machine": ["aws-p3"]}, "expected keys and values"),
        ({"machine": [CLOUD | {"nodees": 2}]}, 'did you mean "nodes"'),
        ({"machine": [{"nodes": 2}]}, "topology: required"),
    ],
)
def test_a_faulty_machine_is_refused_at_its_line(study, sweep, words):
    with pytest.raises(InputError, match=rf"study\.yaml:\d+: .*{words}"):
        study(**TOY, sweep=sweep)
