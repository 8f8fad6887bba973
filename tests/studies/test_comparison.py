"""`predict` with lists of values, and with a length of training."""

import json
import shlex

import pytest
from typer.testing import CliRunner

import traincast
from traincast.cli.main import app
from traincast.errors import InputError
from traincast.report.rounding import about

JOB = "predict llama-3-1b --nodes 2 --sequence 2048 --global-batch 64"


def printed(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False).stdout


def rows(command):
    return json.loads(printed(f"{command} --json"))


def test_each_combination_is_the_row_that_it_would_be_alone():
    table = rows(f"{JOB} -t dgx-h100,dgx-a100 --tp 1,2 --set recompute=none,full")
    assert len({(row["topology"], row["tp"], row["recompute"]) for row in table}) == len(table) == 8
    for row in table[::3]:
        (alone,) = rows(f"{JOB} -t {row['topology']} --tp {row['tp']} --set recompute={row['recompute']}")
        assert alone.items() <= row.items()


@pytest.mark.parametrize("flags", ["--tp 2,3", "--nodes 2,3"])
def test_an_impossible_combination_is_a_row_that_says_why(flags):
    good, bad = rows(f"{JOB} -t dgx-h100 {flags}")
    assert "error" not in good and "step_s" not in bad
    assert f"cannot run: {bad['error']}" in printed(f"{JOB} -t dgx-h100 {flags}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--precision bf16,fp9", '"fp9" is not a precision'),
        ("--tp 3,5", "3 must divide"),
        ("--sequence 8,192", "as 8192"),
        ("--global-batch 1,024", "as 1024"),
        ("--tokens 1,5T", "not a number of tokens"),
    ],
)
def test_a_mistyped_value_is_refused_and_not_compared(flags, words):
    with pytest.raises(InputError, match=words):
        printed(f"{JOB} -t dgx-h100 {flags}")


def test_a_decimal_comma_is_no_list():
    comma, point = (rows(f"{JOB} -t dgx-h100 --set network.link.bandwidth=2{mark}5Gbit/s") for mark in ",.")
    assert comma == point


def test_tokens_give_days_cost_and_energy():
    (row,) = rows(f"{JOB} -t aws-p5 --tokens 300B --set goodput=false")
    hours = 300e9 / row["tokens_per_s"] / 3600
    assert row["train_s"] == pytest.approx(3600 * hours)
    assert row["train_cost"] == pytest.approx(2 * 55.04 * hours)
    assert row["energy_kwh"] == pytest.approx(2 * 8.4 * hours)  # a node of eight H100s draws 8.4 kW
    (capped,) = rows(f"{JOB} -t aws-p5 --tokens 300B --set power_limit_w=500")
    assert capped["energy_kwh"] == pytest.approx(2 * (8.4 - 8 * 0.2) * capped["train_s"] / 3600)
    assert printed(f"{JOB} -t aws-p5 --tokens 300B").startswith("Training on 300 billion tokens takes about")


def test_an_owned_server_costs_the_power_that_it_states():
    purchase = {"node_price": 1e5, "node_watts": 5000, "price_per_kwh": 0.2}
    keys = {"purchase": purchase, "pricing": "own", "tokens": "1B"}
    row = traincast.predict("llama-3-1b", "dgx-a100", 1, keys).iloc[0]
    assert row["energy_kwh"] == pytest.approx(5 * row["train_s"] / 3600)
    assert row["train_cost"] == pytest.approx(0.2 * row["energy_kwh"])


def test_a_measured_run_is_of_the_fixed_settings_and_not_of_every_row(tmp_path):
    job = "predict resnet50 -t dgx1-v100 --nodes 1"
    (usual,) = rows(job)
    (tmp_path / "run.csv").write_text(f"nodes,gpus,samples_per_s\n1,8,{0.9 * usual['samples_per_s']}\n")
    full, half = rows(f"{job} --precision fp32,fp16 --measured {tmp_path / 'run.csv'}")
    assert full["samples_per_s"] == pytest.approx(0.9 * usual["samples_per_s"], rel=0.02)
    assert half["samples_per_s"] > 1.5 * full["samples_per_s"]


def test_three_notes_show_the_weightiest_first_and_explain_gives_the_rest():
    job = "predict qwen-3-30b-a3b -t aws-p4d --nodes 4 --ep 8"
    few, every = (
        [line for line in printed(job + more).splitlines() if line[:2] == "- "] for more in ("", " --explain")
    )
    assert few == every[:3] and "too much" in few[0]
    assert f"--explain adds {len(every) - 3} notes." in printed(job)


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ((919_090, 804_172, 1_150_000), "about 920,000 USD (800,000 to 1,150,000)"),
        ((919_090, 912_000, 926_400), "about 919,000 USD (912,000 to 926,000)"),
        ((2.51, 2.3, 4.34), "about 2.5 USD (2.3 to 4.3)"),
        ((12.0, 0.3, 90.0), "about 12 USD (0.3 to 90)"),
    ],
)
def test_a_figure_is_rounded_to_what_its_interval_supports(figures, words):
    assert about(*figures, "USD") == words
