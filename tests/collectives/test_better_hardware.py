"""A better GPU, link or fabric never slows a job, beyond the 1% that a change in NCCL's choice can cost."""

import random
from itertools import pairwise

import pytest

from traincast import predict

# Each key's values, from worst to best.
UPGRADES = {
    "device": ["t4", "v100", "a100", "h100", "b200"],
    "node.link": ["pcie3", "pcie4", "pcie5", "nvlink3", "nvlink4"],
    "node.nics": [1, 2, 4, 8],
    "network.link": ["ethernet-10g", "ethernet-25g", "ethernet-100g", "roce-100g", "roce-200g", "roce-400g"],
    "network.oversubscription": [8, 4, 2, 1],
}


@pytest.mark.filterwarnings("ignore")  # on one node, the network has no effect
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("key", UPGRADES)
def test_an_upgrade_never_slows_a_job(key, seed):
    rng = random.Random(f"{key} {seed}")
    settings = {name: rng.choice(values) for name, values in UPGRADES.items()}
    settings |= {"network.shape": "leaf-spine", "network.nodes_per_leaf": 4, "precision": "fp32"}
    settings["placement"] = rng.choice(["packed", "spread"])
    model, nodes = rng.choice(["resnet50", "vgg16"]), rng.choice([1, 2, 4, 16])
    steps = [predict(model, "dgx-a100", nodes, settings | {key: value}).step_s[0] for value in UPGRADES[key]]
    assert all(better <= worse * 1.01 for worse, better in pairwise(steps)), (model, nodes, settings, steps)
