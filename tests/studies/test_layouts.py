"""`traincast plan`: its search against brute force, and its output against `predict`."""

import json
import math

import pytest

import traincast
from traincast.engine.scale_factors import NOMINAL
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.strategies.build import memory_of
from traincast.studies.plan.bound import Bounds, Trial
from traincast.studies.plan.search import NOT_WORTH, family_of, fits_safely, refusal_of, sample_s, search
from traincast.studies.plan.space import Space
from traincast.studies.sizes import requests_of
from traincast.studies.sweeps.choices import with_choices

DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 6144,
    "intermediate_size": 24576,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
EXPERTS = DENSE | {"model_type": "mixtral", "hidden_size": 1536, "num_local_experts": 4, "num_experts_per_tok": 2}
SMALL = {"devices_per_node": 2, "global_batch": 4}


@pytest.fixture
def config(tmp_path):
    def write(keys=DENSE):
        (tmp_path / "config.json").write_text(json.dumps(keys))
        return str(tmp_path / "config.json")

    return write


def request_of(model, topology, nodes, **keys):
    return requests_of((model,), topology, [nodes], Document(keys, "test"))[0]


@pytest.mark.parametrize(
    ("model", "topology", "keys"),
    [
        (DENSE, "dgx-a100", {"sequence": 4096, "device": "a100-40gb"}),
        (DENSE, "aws-p3", {"sequence": 2048, "device": "a100-80gb", "framework": "torchtitan", "recompute": "none"}),
        (EXPERTS, "dgx-h100", {"sequence": 512, "tp": 1, "recompute": "none"}),
        ("vgg16", "aws-p3", {"global_batch": 1024}),
    ],
)
def test_the_search_equals_brute_force_and_its_bounds_hold(config, model, topology, keys):
    request = request_of(model if isinstance(model, str) else config(model), topology, 2, **SMALL | keys)
    families, space, bounds, tried = {}, Space(request.case), Bounds(request.case, NOMINAL), 0
    for layout in space.layouts():
        case = with_choices(request.case, layout)
        try:
            if refusal_of(case, layout) or not fits_safely(case):
                continue
        except InputError:
            continue
        seconds, tried = sample_s(case), tried + 1
        trial = Trial(layout, case.config, case.config.batch)
        assert max(bounds.sample_s(trial), bounds.with_stragglers_s(trial, case.job())) <= seconds * (1 + NOT_WORTH), (
            layout
        )
        assert not case.architecture or bounds.memory(trial) <= memory_of(case.job()).high, layout
        family = family_of(layout)
        families[family] = min(families.get(family, math.inf), seconds)
    for at_once in (1, 3):
        found = search(request.case, top=3, at_once=at_once)
        times = [sample_s(with_choices(request.case, one)) for one in found.best]
        assert times == pytest.approx(sorted(families.values())[:3], rel=NOT_WORTH)
    assert search(request.case).simulated < tried


def test_predict_gives_every_finalist_the_same_row(config, traincast, tmp_path):
    common = [config(), "-t", "dgx-a100", "--nodes", 2]
    flags = ["--global-batch", 8, "--sequence", 2048, "--set", "devices_per_node=2", "--set", "node.price_per_hour=10"]
    done = traincast(
        "plan", *common, *flags, "--tokens", "1B", "--top", 2, "--workers", 2, "-o", tmp_path / "out", "--json"
    )
    best, second = json.loads(done.stdout)
    assert best["step_s"] <= second["step_s"]
    assert best["train_s"] == pytest.approx(1e9 / best["tokens_per_s"] / best["goodput"])
    assert best["train_cost"] == pytest.approx(20 * best["train_s"] / 3600)
    settings = [word for key, value in best["settings"].items() for word in ("--set", f"{key}={value}")]
    (row,) = json.loads(traincast("predict", *common, *settings, "--tokens", "1B", "--json").stdout)
    assert row == {key: best[key] for key in row}
    assert "--tensor-model-parallel-size" in (tmp_path / "out/report.html").read_text()


def test_a_setting_that_is_given_is_not_searched(config):
    table = traincast.plan(config(), "dgx-a100", 1, 16, sequence=1024, settings={"pp": 2, "schedule": "gpipe"})
    assert set(table["pp"]) == {2}
    assert set(table["schedule"]) == {"gpipe"}
    assert table["tp"].is_unique


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("llama-3-70b", {"pp": 1, "cp": 1}, r"no layout fits in memory. .* GB a GPU, .* GB too much"),
        ("llama-3-8b", {"tp": 1, "pp": 1, "cp": 1, "global_batch": 3}, "no layout can run a global batch of 3 on 8"),
        ("llama-3-8b", {"ep": 2}, "has no experts"),
        ("llama-3-8b", {"global_batch": None}, "global_batch: required"),
        ("resnet50", {"tokens": "1T"}, "sequence length of resnet50 is not known"),
        ("no-such-model", {}, "no-such-model"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(model, keys, message):
    with pytest.raises(InputError, match=message):
        traincast.plan(model, "dgx-a100", 1, settings={"global_batch": 8} | keys)


@pytest.mark.parametrize("figure", ["step_s", "tokens_per_s", "samples_per_s"])
def test_a_measured_step_of_one_layout_calibrates_the_plan(tmp_path, config, figure):
    model, layout = config(), {"tp": 2, "batch": 1, "global_batch": 16}
    step_s = 1.3 * traincast.predict(model, "dgx-h100", 1, layout)["step_s"][0]
    value = {"step_s": step_s, "tokens_per_s": 16 * 4096 / step_s, "samples_per_s": 16 / step_s}[figure]
    (table := tmp_path / "run.csv").write_text(f"nodes,gpus,tp,micro_batch,global_batch,{figure}\n1,8,2,1,16,{value}\n")

    def best(**settings):
        return traincast.plan(model, "dgx-h100", 1, 16, top=1, settings=settings).iloc[0]

    assert best(measured=str(table), tp=2, pp=1, cp=1, batch=1, zero_stage=1).step_s == pytest.approx(step_s, rel=0.01)
    cold, warm = best(), best(measured=str(table))
    assert 1.15 < warm.step_s / cold.step_s < 1.35
    assert warm.high_step_s / warm.low_step_s < cold.high_step_s / cold.low_step_s


def test_the_name_of_a_models_file_changes_no_figure(tmp_path):
    tables = []
    for name in ("one", "another"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(DENSE))
        tables.append(traincast.predict(tmp_path / name, "dgx-h100", 2)[["step_s", "low_step_s", "high_step_s"]])
    assert tables[0].equals(tables[1])
