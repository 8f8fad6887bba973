"""What must hold of any answer, over seeded studies whose prices put their options near a tie."""

import random
import re

import pytest
import yaml

import traincast
from traincast.run_experiment import run_experiment
from traincast.studies.experiment import read_experiment

GBITS = (25, 50, 100, 200, 400)


def seeded(seed):
    """Return a study's keys. Each faster link costs about what it saves, for a job that sends 100 MB in 100 ms."""
    draw = random.Random(seed)
    buys, links = draw.random() < 0.5, []
    for gbit in draw.sample(GBITS, 3):
        extra = max(0.0, 1.06 / (1 + 1.2 / gbit) * draw.uniform(0.97, 1.03) - 1)
        prices = {
            "nic_price": round(1e5 * extra),
            "port_price": 0,
            "cable_price": 0,
            "price_per_hour": round(10 * extra, 2),
        }
        links.append(
            {"name": f"{gbit}g", "transport": draw.choice(["rdma", "rdma", "tcp"]), "bandwidth": f"{10 * gbit} Gbit/s"}
            | prices
        )
    topology = {"name": "lab", "node": {"devices": 1, "price_per_hour": 10}, "network": {"shape": "switch"}}
    keys = {"topology": topology, "samples": 1e7, "pricing": "buy" if buys else "rent", "strategy": "ddp", "batch": 10}
    keys["purchase"] = {"node_price": 1e5, "node_watts": 500, "price_per_kwh": 0.1}
    if seed % 2:
        keys |= {"study": "plan", "max_global_batch": 40, "bucket_size": "25 MiB"}
        keys |= {"deadline": f"{draw.uniform(12, 20):.1f} h"} if draw.random() < 0.6 else {}
    topology["network"]["link"] = "roce-100g"
    return keys | {"sweep": {"nodes": [2, 4], "network.link": links}}


@pytest.fixture
def report(study, tmp_path):
    def run(keys):
        (tmp_path / "seeded.yaml").write_text(yaml.safe_dump({"workloads": "toy.json"} | keys))
        return run_experiment(read_experiment(str(tmp_path / "seeded.yaml")), None, workers=1)

    return run


def number(text):
    return float(text.replace(",", ""))


def percent(cell):
    return {"over 95%": 96, "under 5%": 4}.get(cell) or int(cell[:-1])


@pytest.mark.parametrize("seed", range(60))
def test_an_answer_agrees_with_itself_and_with_its_table(report, seed):
    keys = seeded(seed)
    found, is_plan = report(keys), "study" in keys
    first, whole = "\n".join(found.summary), "\n".join(found.explained)
    table = next(block for block in found.blocks if hasattr(block, "header"))
    rows = found.table[found.table["qualifies"]] if is_plan else found.table.query("nodes == 4")
    names = [
        f"{n} x lab, {link}" if is_plan else link for n, link in zip(rows["nodes"], rows["network.link"], strict=True)
    ]
    costs = dict(zip(names, rows["train_cost"], strict=True))
    winner = re.match(r"(?:Rent|Buy|Choose) (.*?):", first)[1]

    assert table.rows[0][0] == winner and costs[winner] <= 1.01 * min(costs.values())
    assert "10 million samples" in found.summary[0] and ("to buy" in found.summary[0]) == (keys["pricing"] == "buy")
    assert ("chance of meeting the deadline" in found.summary[0]) == ("deadline" in keys)
    assert sum(line.startswith("- ") for line in found.summary) <= 3
    named = set(re.findall(r"\d x lab, \d+g" if is_plan else r"\b\d+g\b", first))
    assert named <= {row[0] for row in table.rows}

    if sum(cost <= 1.01 * min(costs.values()) for cost in costs.values()) > 1:
        assert re.search(r"[Ii]t ties with .* within .*, and \w+", first)
    if saving := re.search(r"ties with (\S+) in .* costs ([\d,.]+) USD less (to buy|an hour)", first):
        prices = dict(zip(names, rows["purchase_cost" if saving[3] == "to buy" else "cost_per_hour"], strict=True))
        assert prices[saving[1]] - prices[winner] == pytest.approx(number(saving[2]), rel=0.01)
    assert "safer" not in whole
    if not is_plan:
        own, *others = (row[-1] for row in table.rows)
        assert all(cell == "a tie" or percent(cell) <= percent(own) for cell in others)
    if even := re.search(r"costs less than ([\d,.]+) USD .*?\(now ([\d,.]+) USD\)", whole):
        assert number(even[1]) > number(even[2])
    if reach := re.search(r"links reach (\d+)%", whole):
        assert int(reach[1]) < 100


def test_a_tie_between_bought_networks_goes_to_the_one_that_costs_less_to_buy(report):
    def link(name, gbit, price):
        prices = {"nic_price": price, "port_price": 0, "cable_price": 0}
        return {"name": name, "transport": "rdma", "bandwidth": f"{gbit} Gbit/s"} | prices

    # 100 MB take 1 ms more of a 100 ms step at 400 than at 800 Gbit/s, and the faster link adds 1.2% to a node's price.
    keys = seeded(0) | {"pricing": "buy", "library": "ideal"}
    found = report(keys | {"sweep": {"nodes": 2, "network.link": [link("fast", 800, 1200), link("slow", 400, 0)]}})
    assert found.summary[0].startswith(
        "Buy slow: it ties with fast in the cost of training, within 1%, and costs 2,400 USD less to buy."
    )
    assert "The choice stays" not in "".join(found.explained)


def test_each_model_gets_how_far_it_scales_and_the_least_network_for_that():
    links = ["ethernet-1g", "ethernet-10g", "infiniband-edr"]
    keys = {"workloads": ["inception3", "vgg16"], "topology": "dgx1-v100", "node.nics": 1, "min_efficiency": 0.7}
    results = traincast.run(keys | {"sweep": {"nodes": [1, 4], "network.link": links}})
    keeps = results.table.query("nodes == 4 and efficiency >= 0.7").groupby("workload")["network.link"].first()
    assert keeps["inception3"] != keeps["vgg16"]
    assert results.summary.startswith(
        "inception3 and vgg16 scale to 4 nodes, the most tried, at 70% efficiency. "
        f"For that, inception3 needs {keeps['inception3']}; vgg16 needs {keeps['vgg16']}."
    )
