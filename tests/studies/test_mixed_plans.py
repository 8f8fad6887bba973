"""`plan` on several kinds of node and across sites: its search against brute force, and what it says."""

import math
from contextlib import suppress
from pathlib import Path

import pytest

from traincast.errors import InputError
from traincast.files.document import Document
from traincast.network.load import topology_document
from traincast.predict.case import case_of
from traincast.report.layouts import launch_lines, notes_of, opening_lines
from traincast.studies.plan.layouts import plan_layouts
from traincast.studies.plan.search import NOT_WORTH, fits_safely, refusal_of, sample_s, search
from traincast.studies.plan.space import Space
from traincast.studies.sweeps.choices import with_choices
from traincast.workers import Options

FILES = Path(__file__).parents[1] / "network/files"
MODEL = "llama-3-8b:layers=6"
SMALL = {"devices_per_node": 1, "sequence": 2048, "global_batch": 16}
OLD_FIRST = [{"count": 1, "extends": "dgx-a100"}, {"count": 1}]


@pytest.mark.parametrize(
    ("topology", "keys"),
    [
        ("dgx-h100", {"nodes": 2, "node_groups": OLD_FIRST}),
        ("dgx-h100", {"nodes": 2, "node_groups": OLD_FIRST, "balance_work": True}),
        (str(FILES / "two_sites.yaml"), {"nodes": 8, "global_batch": 8, "batch": 1}),
        (str(FILES / "two_sites.yaml"), {"nodes": 8, "batch": 1, "strategy": "local-sgd"}),
    ],
    ids=["even", "balanced", "sites", "local-sgd"],
)
def test_the_search_finds_what_brute_force_does(topology, keys):
    case = case_of((MODEL,), topology_document(topology), Document(SMALL | {"recompute": "none"} | keys, "test"))
    best_s = math.inf
    for layout in Space(case).layouts():
        with suppress(InputError):
            if (
                "offload" not in layout
                and not refusal_of(own := with_choices(case, layout), layout)
                and fits_safely(own)
            ):
                best_s = min(best_s, sample_s(own))
    assert search(case).sample_s == pytest.approx(best_s, rel=NOT_WORTH)


def planned(topology, workload=MODEL, **keys):
    plan = plan_layouts(Document({"workloads": workload, "topology": topology} | keys, "test"), Options(workers=1))
    lines = [*opening_lines(plan), *notes_of(plan).every, *(line for line, _ in launch_lines(plan))]
    return plan, " ".join(lines)


def test_a_split_that_the_framework_cannot_launch_is_named_but_not_offered():
    plan, text = planned("dgx-h100", nodes=2, node_groups=OLD_FIRST, pp=1, **SMALL)
    assert not any(one.row["settings"].get("balance_work") for one in plan.finalists)
    assert "but megatron cannot launch this uneven split" in text


def test_a_script_of_ones_own_gets_the_balanced_split():
    plan, _ = planned("dgx-h100", "resnet50", nodes=2, node_groups=OLD_FIRST, global_batch=2048)
    assert plan.finalists[0].row["settings"]["balance_work"]


def test_gpus_that_only_hold_the_others_back_are_left_out():
    groups = [{"count": 1, "name": "old", "slowdown": 30}, {"count": 1, "name": "new"}]
    _, text = planned("dgx-h100", nodes=2, node_groups=groups, **SMALL)
    assert "Leave nodes out: on 1 new node alone" in text
    assert "--nodes 1 --set only=new" in text


def test_across_two_sites_the_pipeline_crosses_and_one_site_is_named():
    plan, text = planned(str(FILES / "two_sites.yaml"), nodes=8, **SMALL)
    assert plan.finalists[0].row["pp"] > 1
    assert "Its pp traffic crosses" in text
    assert "Leave nodes out: on siteA's 4 nodes alone" in text
