import re
from itertools import product

import pytest

import traincast
from traincast.errors import InputError

SAMPLES = 1e7
MACHINES = {"aws-g4dn": 3.912, "aws-p3": 24.48}
SWEEP = {
    "topology": list(MACHINES),
    "nodes": [1, 2, 4, 8],
    "batch": [16, 64, 512],
    "strategy": ["ddp"],
    "bucket_size": [None, "5 MiB"],
}
PLAN = {"study": "plan", "workloads": "resnet50", "samples": SAMPLES, "max_global_batch": 2048, "sweep": SWEEP}


@pytest.fixture(scope="module")
def candidates():
    """Every combination, predicted one at a time: (seconds, cost, efficiency, name)."""
    found = []
    for machine, nodes, batch, _, bucket in product(*SWEEP.values()):
        row = traincast.predict("resnet50", machine, nodes, {"batch": batch, "bucket_size": bucket}).iloc[0]
        if row["fits"] and row["devices"] * batch <= 2048:
            seconds = SAMPLES / row["samples_per_s"]
            name = f"{nodes} x {machine}, batch {batch}, ddp" + f", bucket_size {bucket}" * bool(bucket) + ":"
            found.append((seconds, seconds / 3600 * nodes * MACHINES[machine], row["efficiency"], name))
    return found


@pytest.mark.parametrize(
    ("limits", "allowed"),
    [
        ({"deadline": "1 h"}, lambda seconds, cost, efficiency: seconds <= 3600),
        ({"budget": 26}, lambda seconds, cost, efficiency: cost <= 26),
        ({"min_efficiency": 0.9}, lambda seconds, cost, efficiency: efficiency >= 0.9),
    ],
)
def test_the_plan_equals_brute_force(study, candidates, limits, allowed):
    good = [one for one in candidates if allowed(*one[:3])]
    assert 1 < len(good) < len(candidates)
    summary = study(**PLAN, **limits).summary
    over = sum(n * gpus * b > 2048 for n in SWEEP["nodes"] for gpus in (4, 8) for b in SWEEP["batch"])
    assert f"Left out: {2 * over} combinations" in summary
    tied = [one for one in good if one[1] <= 1.01 * min(cost for _, cost, *_ in good)]
    assert re.match(rf"Rent {min(tied)[3][:-1]}( \(plan A\))?:", summary)  # the fastest of those that tie on cost
    assert "fastest: " + min(good)[3] in summary.lower().replace("mib", "MiB")
    assert re.search(f"best trade-off[a-z ]*: {min(good, key=lambda one: one[0] * one[1])[3]}", summary, re.IGNORECASE)


def test_the_pareto_front_holds_exactly_the_unbeaten(study, candidates):
    unbeaten = [a for a in candidates if not any(b[0] < a[0] and b[1] <= a[1] for b in candidates)]
    front = study(**PLAN).figures[0].data[0]
    assert list(front.y) == pytest.approx([cost for _, cost, *_ in sorted(unbeaten)])


def test_the_nearest_miss_is_shown_when_nothing_qualifies(study, candidates):
    summary, (seconds, _, _, name) = study(**PLAN, deadline="1 min").summary, min(candidates)
    assert summary.startswith(f"No plan qualifies. The nearest is {name[:-1]}, which misses")
    assert f"misses the deadline limit by {seconds / 60 - 1:.0%}" in summary


def test_a_plan_without_prices_is_refused(study):
    with pytest.raises(InputError, match=r"dgx1-v100 has no node\.price_per_hour"):
        study(**PLAN | {"sweep": {"nodes": 1, "batch": 8}}, topology="dgx1-v100")


def test_each_size_gets_the_layout_that_the_plan_command_finds(study):
    keys = {"global_batch": 16, "sequence": 2048, "tokens": "10B", "node.price_per_hour": 20, "framework": "megatron"}
    table = study(study="plan", workloads="gpt-1.3b", topology="dgx-a100", max_nodes=3, **keys).table
    assert table["nodes"].tolist() == [1, 2, 3]
    for row in table.to_dict("records"):
        best = traincast.plan("gpt-1.3b", "dgx-a100", row["nodes"], settings=keys, top=1).iloc[0]
        for key in ("tp", "pp", "batch", "step_s", "goodput", "train_s", "high_train_s", "train_cost"):
            assert row[key] == best[key]


def test_a_large_model_is_split_under_the_cap_on_its_batch(study):
    keys = {"workloads": "llama-3-8b", "topology": "aws-p4d", "tokens": "1B", "max_global_batch": 20, "nodes": 1}
    row = study(study="plan", sequence=2048, **keys).table.iloc[0]
    assert row["qualifies"]
    assert 16 <= row["global_batch"] <= 20
    assert row["train_s"] == pytest.approx(1e9 / row["tokens_per_s"] / row["goodput"])


def test_hybrid_sharding_is_searched(study):
    """The model needs sharding, and the network between the nodes is too slow to gather its weights."""
    keys = {"workloads": "gpt-7b", "topology": "aws-p4d", "network.link": "roce-25g", "samples": 1e6, "nodes": 4}
    row = study(study="plan", max_global_batch=64, batch=1, framework="pytorch", **keys).table.iloc[0]
    assert (row["strategy"], row["shard_gpus"]) == ("fsdp", 8)


@pytest.mark.parametrize(("width", "touch"), [(1200, False), (390, True)])
def test_the_page_marks_its_plans_and_labels_its_chart(study, tmp_path, open_page, width, touch):
    study(tmp_path / "out", **PLAN, deadline="1 h", currency="EUR")
    page = open_page(tmp_path / "out/report.html", width, touch=touch)
    page.wait_for_selector(".xtick")
    assert page.locator(".answer").first.inner_text().startswith("Rent ")
    assert "Recommended" in page.locator("tr.marked").inner_text()
    chart = page.locator(".js-plotly-plot").first
    assert page.locator("table").first.bounding_box()["y"] < 600
    assert min(chart.locator(".xtick").count(), chart.locator(".ytick").count()) >= 3
    assert "Training cost (EUR)" in chart.text_content()
    label, line = (chart.locator(part).first.bounding_box() for part in (".annotation", ".shapelayer path"))
    assert chart.locator(".annotation").first.text_content() == "Deadline: 1 h"
    assert label["x"] <= line["x"] <= label["x"] + label["width"]


def test_the_page_says_when_no_plan_qualifies(study, tmp_path, open_page):
    study(tmp_path / "out", **PLAN | {"sweep": {"topology": "aws-p3", "nodes": [1, 2]}}, deadline="1 min")
    page = open_page(tmp_path / "out/report.html", 390, touch=True)
    page.wait_for_selector(".xtick")
    assert page.locator(".warning").first.inner_text().startswith("No plan qualifies. The nearest is 2 x aws-p3")
    assert "Nearest miss" in page.locator("tr.marked").inner_text()
    assert "Recommended" not in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_no_plan_qualifies_where_nothing_fits(study):
    keys = {"workloads": "llama-3-70b", "topology": "aws-p3", "tokens": "1B", "global_batch": 1, "sequence": 512}
    assert "fits in memory on no cluster" in study(study="plan", nodes=1, tp=8, **keys).summary


def test_a_better_gpu_is_never_free(study):
    keys = {"study": "plan", "topology": "aws-p3", "samples": 1e6, "max_global_batch": 80, "nodes": 1, "batch": 10}
    with pytest.raises(InputError, match="the machines differ and their price does not"):
        study(**keys, strategy="horovod", sweep={"device": ["v100", "h100"]})
    assert "at aws-p3's price, although" in study(**keys, strategy="horovod", device="h100").summary
    machines = [{"device": "v100", "price_per_hour": 24}, {"device": "h100", "price_per_hour": 98}]
    results = study(**keys, strategy="horovod", sweep={"node": machines})
    assert results.table["cost_per_hour"].tolist() == [24, 98]
    assert "no effect" not in results.summary  # the search's own bucket sizes are not the user's


def test_the_answer_gives_its_odds_and_the_price_that_would_reverse_it(study):
    def plan(price):
        machines = [{"extends": "aws-p3", "name": "v100s", "node": {"price_per_hour": price}}, "aws-g4dn"]
        return study(**PLAN | {"sweep": {"topology": machines}}, nodes=1, batch=64, strategy="ddp").summary

    summary = plan(5)
    assert summary.startswith("Rent 1 x v100s")
    assert "The chance that 1 x v100s really is the cheapest way to train" in summary
    break_even = float(re.search(r"while a node costs less than ([\d.]+) USD an hour", summary)[1])
    assert plan(0.97 * break_even).startswith("Rent 1 x v100s")
    assert plan(1.03 * break_even).startswith("Rent 1 x aws-g4dn")


def test_a_near_miss_and_a_plan_with_time_to_spare_are_named(study):
    keys = PLAN | {"sweep": {"nodes": [1, 2, 8]}, "topology": "aws-p3", "batch": 32, "strategy": "ddp"}
    one_node_s = study(**keys).table["train_s"][0]
    assert re.search(
        r"A near miss: 1 x aws-p3 .* but misses the deadline limit by 1\.0%",
        study(**keys, deadline=f"{one_node_s / 1.01} s").summary,
    )
    assert re.search(
        r"(?s)deadline of .* is 5\d%\..*For more time to spare, \d x",
        study(**keys, deadline=f"{one_node_s * 1.01} s").summary,
    )
