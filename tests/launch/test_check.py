"""`traincast check`, and a user's files on the other commands."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import traincast
from launch.logs import megatron_arguments, megatron_steps
from traincast.cli.main import app
from traincast.errors import InputError

FILES = Path(__file__).parent / "files"
JOB = "llama-3-8b -t dgx-h100 --nodes 2 --tp 2 --batch 1 --global-batch 64 --sequence 4096 --set overlap=false"
JOB += " --set gather_in_forward=false --set sequence_parallel=false"


def run(*words):
    return CliRunner().invoke(app, " ".join(map(str, words)).split(), catch_exceptions=False)


def answer(*words):
    return json.loads(run(*words, "--json").stdout)


@pytest.fixture
def log(tmp_path):
    """Write the log of a run that took as long as `predict` says it would with these further flags."""

    def write(flags="", times=1.0, messages="", **arguments):
        step_s = answer("predict", JOB, flags)[0]["step_s"] * times
        (tmp_path / "log").write_text(megatron_arguments(**arguments) + messages + megatron_steps([step_s] * 9))
        return tmp_path / "log"

    return write


def test_a_run_as_fast_as_predicted_is_healthy(log):
    found = answer("check", log(), "-t dgx-h100")
    assert (found["verdict"], found["causes"]) == ("healthy", [])
    assert found["measured_step_s"] == pytest.approx(found["expected_step_s"], rel=1e-3)
    assert found["low_step_s"] < found["expected_step_s"] < found["high_step_s"]


def test_each_gain_is_what_predict_gives_with_those_settings(log):
    path = log(recompute_granularity="full")
    found = answer("check", path, "-t dgx-h100")
    assert found["changes"][0]["settings"]["recompute"] == "none"
    for change in found["changes"]:
        flags = " ".join(f"--set {key}={json.dumps(value).strip(chr(34))}" for key, value in change["settings"].items())
        (row,) = answer("predict", path, "-t dgx-h100", flags)
        assert row["fits"]
        assert change["gain"] == pytest.approx(found["expected_step_s"] / row["step_s"] - 1, rel=1e-3)


def test_changes_are_a_diff_of_the_scripts_own_flags(tmp_path):
    (tmp_path / "log").write_text(megatron_steps([19.0] * 5, batch=512))
    text = run("check", tmp_path / "log", "-t dgx-h100 --from", FILES / "megatron_launch.sh").stdout
    lines = [line.strip() for line in text.splitlines()]
    assert lines[lines.index("- --tensor-model-parallel-size 4") + 1] == "+ --tensor-model-parallel-size 2"


def test_a_fall_back_to_sockets_is_named_first_unless_the_log_rules_it_out(log):
    slow = "--set network.link=ethernet-25g --set node.nics=1"
    found = answer("check", log(slow), "-t dgx-h100")
    assert (found["verdict"], found["causes"][0]["can_explain"]) == ("slow", True)
    assert "sockets" in found["causes"][0]["cause"]
    assert "NCCL_DEBUG" in found["causes"][0]["test"]
    causes = answer("check", log(slow, messages="NCCL INFO Using network IB\n"), "-t dgx-h100")["causes"]
    assert not [one for one in causes if "sockets" in one["cause"]]
    shown = answer("check", log(times=1.5, messages="NCCL INFO Using network Socket\n"), "-t dgx-h100")["causes"][0]
    assert ("sockets" in shown["cause"], shown["seen_in_log"]) == (True, True)


def test_causes_that_cannot_reach_the_gap_come_last_and_one_node_has_no_network(log):
    causes = answer("check", log(times=12, world_size=8), "-t dgx-h100")["causes"]
    assert [one["can_explain"] for one in causes] == sorted((one["can_explain"] for one in causes), reverse=True)
    assert not next(one for one in causes if "A GPU is slow" in one["cause"])["can_explain"]
    assert not [one for one in causes if "sockets" in one["cause"] or "NIC" in one["cause"]]


def test_an_impossible_step_is_implausible_and_gets_no_advice(log):
    found = answer("check", log(times=1 / 8), "-t dgx-h100")
    assert (found["verdict"], found["changes"]) == ("implausible", [])
    assert "micro-step" in found["causes"][0]["cause"]  # a step has 8


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (megatron_steps([1.0] * 3), "", "--model"),
        (megatron_steps([1.0] * 3), "--model llama-3-8b", "--nodes"),
        (megatron_arguments(), "", "no timed step"),
    ],
    ids=["model", "size", "steps"],
)
def test_what_is_missing_is_named(tmp_path, text, flags, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(InputError, match=message):
        run("check", tmp_path / "log", "-t dgx-h100", flags)


def test_a_log_is_a_measured_run_that_predictions_pass_through(log):
    path, before = log(times=1.1), answer("predict", JOB)[0]
    assert answer("predict", JOB, "--measured", path)[0]["step_s"] == pytest.approx(1.1 * before["step_s"], rel=0.02)
    with pytest.raises(InputError, match="is of llama-3-8b"):
        run("predict llama-3-1b -t dgx-h100 --nodes 1 --measured", path)


def test_from_gives_what_the_same_flags_give():
    job = "predict llama-3-8b -t dgx-h100 --nodes 1 --sequence 2048"
    flags = "--set framework=deepspeed --set zero_stage=3 --set offload=parameters"
    assert answer(job, "--from", FILES / "ds_config.json") == answer(job, flags)


def test_a_plan_from_a_job_ends_with_its_present_layout_and_gives_the_gain_over_it(log):
    path = log(recompute_granularity="full")
    *found, present = answer("plan", path, "-t dgx-h100 --workers 1 --top 2")
    assert [row["present"] for row in (*found, present)] == [False, False, True]
    assert present["step_s"] == answer("predict", path, "-t dgx-h100")[0]["step_s"]
    assert (found[0]["nodes"], found[0]["global_batch"]) == (2, 64)
    assert found[0]["gain"] == pytest.approx(present["step_s"] / found[0]["step_s"] - 1)
    assert found[0]["gain"] > 0.2  # recomputing adds a third to the arithmetic


def test_the_api_gives_what_the_commands_give(log):
    path = log(times=2)
    assert traincast.check(path, "dgx-h100").iloc[0].to_dict() == answer("check", path, "-t dgx-h100")
    table = traincast.predict("llama-3-8b", ["dgx-h100"], settings={"tp": [1, 2]}, files=path)
    assert table["step_s"][1] == answer("predict", path, "-t dgx-h100")[0]["step_s"]


def test_the_page_draws_each_step_and_shows_names_as_text(log, tmp_path, open_page):
    path = log(times=2).rename(tmp_path / "<b>log")
    run("check", path, "-t dgx-h100 -o", tmp_path / "out")
    page = open_page(tmp_path / "out/report.html")
    page.wait_for_selector(".point")
    assert page.locator(".point").count() == 9
    assert "This run is slow" in page.inner_text("body")
    assert "<b>log" in page.inner_text("body")
