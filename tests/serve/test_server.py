"""The server's answers and guards, without a browser. `make test-oldest` runs this on the lowest Dash."""

import base64
import io
import json
import shlex
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
import yaml

import traincast
from launch.logs import megatron_arguments, megatron_steps
from traincast.config.settings import ABOUT
from traincast.serve.server import MAX_REQUEST_BYTES, serving
from traincast.serve.uploads import MAX_FILES

TESTS = Path(__file__).parents[1]
JOB = {"model": "llama-3-1b", "topology": "aws-p5", "nodes": 2, "global_batch": 64, "tokens": "10B"}
CONFIG = json.dumps(
    {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    | {"num_hidden_layers": 6, "vocab_size": 32000, "max_position_embeddings": 2048}
)
CLUSTER = "extends: dgx-a100\nnode: {nics: 1, price_per_hour: 9}\n"
DEEPSPEED = '{"zero_optimization": {"stage": 1}, "train_micro_batch_size_per_gpu": 3}'


def step_ms(shown):
    scale = 1e3 if "(s)" in shown["step-chart"]["layout"]["xaxis"]["title"]["text"] else 1
    return scale * sum(part["x"][0] for part in shown["step-chart"]["data"])


def downloaded(served, **values):
    return base64.b64decode(served.call("download", **values)["download"]["content"])


def test_every_setting_has_a_control_with_its_help(served):
    layout = served.request("GET", "/_dash-layout")[1]
    assert [key for key in ABOUT if f'"data-key":"{key}"' not in layout] == []
    assert "GPUs that share each layer" in layout


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": CONFIG, "lab.yaml": CLUSTER, "gpu.yaml": "name: mine\nextends: a100\n"},
        {"my step.json": (TESTS / "samples/workload-v3.json").read_text()},
        {"train.log": megatron_arguments() + megatron_steps([2.0] * 8)},
        {"launch.sh": (TESTS / "launch/files/megatron_launch.sh").read_text()},
        {"run.sh": "deepspeed --num_gpus 8 train.py --model_name_or_path /x/config.json --deepspeed conf/ds.json"}
        | {"ds.json": DEEPSPEED, "config.json": CONFIG},
        {"runs.csv": "model,nodes,gpus,samples_per_s\nresnet50,1,8,9000\n"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_dropped_files_give_the_step_of_the_command_that_is_shown(served, command_line, files, tmp_path, monkeypatch):
    shown = served.ask(served.drop(files, "model=resnet50&topology=aws-p5&nodes=2"))
    assert shown["refusal"] == ""
    assert str(served.folder) not in json.dumps(shown)
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        Path(name.replace(" ", "_")).write_text(text)
    assert all(name.replace(" ", "_") in shown["command"] for name in files)
    (row,) = command_line(shlex.split(shown["command"])[1:])
    assert step_ms(shown) == pytest.approx(1e3 * row["step_s"], rel=1e-3)


@pytest.mark.parametrize(
    ("key", "text", "words"),
    [
        ("tp", "3", ["--tp", "3"]),
        ("pp", "many", ["--pp", "many"]),
        ("precision", "fp7", ["--precision", "fp7"]),
        ("global_batch", "7", ["--global-batch", "7"]),
        ("device", "h101", ["--device", "h101"]),
        ("tokens", "lots", ["--tokens", "lots"]),
        ("framework", "megatorn", ["--set", "framework=megatorn"]),
        ("bucket_size", "25", ["--set", "bucket_size=25"]),
        ("node.price_per_hour", "-1", ["--set", "node.price_per_hour=-1"]),
        ("set", "network.bandwith=1G", ["--set", "network.bandwith=1G"]),
        ("set", "colour", ["--set", "colour"]),
        ("topology", "dgx-h10", ["-t", "dgx-h10"]),
    ],
)
def test_a_bad_value_gets_the_command_lines_message_at_its_control(served, command_line, key, text, words):
    shown = served.ask({"model": "llama-3-1b", "topology": "aws-p5", "nodes": 2, key: text})
    message = command_line(["predict", "llama-3-1b", "-t", "aws-p5", "--nodes", "2", *words])
    assert shown["marks"]["faults"] == {key: message}


def test_no_other_command_loads_dash():
    words = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "traincast",
        "predict",
        "alexnet",
        "-t",
        "aws-p3",
        "--nodes",
        "1",
    ]
    loaded = {line.split()[-1] for line in subprocess.run(words, capture_output=True, text=True).stderr.splitlines()}
    assert "traincast.cli.serve" in loaded
    assert not loaded & {"dash", "flask"}


def test_no_work_is_done_on_a_question_that_its_page_has_replaced(served):
    older, newer = served.question(JOB), served.question(JOB | {"nodes": 4})
    assert served.call("refusal", question=newer)["title"] == "llama-3-1b on 4 x aws-p5"
    assert served.call("refusal", question=older) == {}


def test_the_experiment_and_the_launch_are_those_of_the_job(served, command_line, tmp_path):
    asked = served.question(JOB | {"tp": 2})
    (tmp_path / "e.yaml").write_bytes(downloaded(served, question=asked, experiment=1))
    table = traincast.run(tmp_path / "e.yaml").table.set_index("nodes")
    (row,) = command_line(shlex.split(served.ask(asked["query"])["command"])[1:])
    assert table.loc[2, ["step_s", "train_cost"]].tolist() == pytest.approx([row["step_s"], row["train_cost"]])
    content = downloaded(served, question=asked, launch=1)
    assert "--tensor-model-parallel-size 2" in zipfile.ZipFile(io.BytesIO(content)).read("launch/launch.sh").decode()
    refused = served.call("download", question=served.question("model=resnet50&topology=aws-p5"), launch=1)
    assert "launch files are written for a transformer" in refused["download-fault"]


def test_the_experiment_holds_the_pinned_options(served, command_line, tmp_path):
    pin = served.question(JOB | {"topology": "aws-p4d", "nodes": 4, "tp": 2})["query"]
    pins = [pin, "model=resnet50&topology=aws-p3&nodes=1"]
    text = downloaded(served, question=served.question(JOB), pins=pins, experiment=1).decode()
    assert "Left out" in text.splitlines()[1] and "resnet50" in text.splitlines()[1]
    rows = [command_line(shlex.split(served.ask(one)["command"])[1:])[0] for one in (JOB, pin)]
    assert traincast.run(yaml.safe_load(text)).table["step_s"].tolist() == pytest.approx([r["step_s"] for r in rows])


def test_it_listens_on_loopback_alone(served):
    lines = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
    listening = [fields[1] for fields in lines if fields[1].endswith(f":{served.port:04X}") and fields[3] == "0A"]
    assert listening == [f"0100007F:{served.port:04X}"]


@pytest.mark.parametrize("path", ["/", "/_dash-layout", "/assets/page.js", "/_dash-update-component"])
def test_other_hosts_and_origins_are_refused(served, path):
    method, own = "POST" if "update" in path else "GET", f"localhost:{served.port}"
    for headers in (
        {"Host": f"example.test:{served.port}"},
        {"Host": f"example.test:{served.port}", "Origin": f"http://example.test:{served.port}"},
        {"Host": "localhost.example.test"},
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"Host": own, "Origin": f"http://localhost:{served.port + 1}"},
    ):
        assert served.request(method, path, **headers)[0].status == 403, headers
    response, _ = served.request("GET", "/", Host=own, Origin=f"http://{own}")
    assert response.status == 200
    assert "frame-ancestors 'none'" in response.getheader("Content-Security-Policy")


@pytest.fixture
def elsewhere(served):
    """Good files in the server's own working folder, which the command line would read."""
    device = (TESTS / "samples/device-v1.yaml").read_text()
    files = {"config.json": CONFIG, "lab.yaml": CLUSTER, "lab": CLUSTER, "gpu.yaml": device, "ds.json": DEEPSPEED}
    files |= {"sizes.sh": "BATCH=3\n", "runs.csv": "model,nodes,gpus,samples_per_s\nllama-3-1b,1,8,20\n"}
    for name, text in files.items():
        (served.folder / name).write_text(text)
    return served.folder


@pytest.mark.parametrize("start", ["{}/", "", "../../../"], ids=["absolute", "bare", "relative"])
def test_no_control_reads_a_file_that_was_not_dropped(served, elsewhere, start):
    for key, text in [
        *(("model", "@config.json"), ("like", "@config.json"), ("from", "@ds.json"), ("measured", "@runs.csv")),
        *(("topology", "@lab.yaml"), ("device", "@gpu.yaml"), ("traced_on", "@gpu.yaml")),
        *(("set", "node.device=@gpu.yaml"), ("set", "node_groups=[{count: 2, extends: @lab.yaml}]")),
    ]:
        shown = served.ask(JOB | {key: text.replace("@", start.format(elsewhere))})
        assert "the page reads only the files that were dropped" in shown["refusal"], key
    assert "neither a file nor" in served.ask(JOB | {"topology": "lab"})["refusal"]
    assert "no such file" in served.ask(JOB | {"model": "config.json", "files": str(elsewhere)})["refusal"]


def test_the_search_takes_no_key_that_names_a_file(served, elsewhere):
    asked = served.question(JOB | {"set": f"measured={elsewhere}/runs.csv"})
    shown = served.call("searching", find=1, question=asked)
    for _ in range(1200):
        if shown["searching"]:  # hidden
            break
        time.sleep(0.1)
        shown = served.call("searching", poll=1, question=asked)
    assert "measured: unknown key" in json.dumps(shown["found"])


def test_no_dropped_file_leads_to_another_and_no_script_is_run(served, elsewhere, command_line, tmp_path):
    script = f"touch {elsewhere}/ran\nX=$(touch {elsewhere}/ran)\nsource {elsewhere}/sizes.sh\n"
    script += f"torchrun --nproc_per_node 8 train.py --model_name_or_path {elsewhere} --deepspeed {elsewhere}/ds.json "
    script += "--per_device_train_batch_size ${BATCH:-2}\n"
    (tmp_path / "run.sh").write_text(script)
    (row,) = command_line(["predict", str(tmp_path / "run.sh"), "-t", "aws-p5"])
    assert (row["batch"], row["parameters"] < 2e8) == (3, True)
    shown = served.ask(served.drop({"run.sh": script}))
    assert shown["title"].startswith("llama-3-8b")
    assert (shown["marks"]["usual"]["batch"], shown["marks"]["usual"]["zero_stage"] != "1") == ("2", True)
    for text in (f"extends: {elsewhere}/lab.yaml", f"extends: dgx-a100\nnode: {{device: {elsewhere}/gpu.yaml}}"):
        assert "no such file" in served.ask(served.drop({"mine.yaml": text}))["refusal"]
    assert not (elsewhere / "ran").exists()


def test_a_config_that_only_a_recording_could_time_is_left_to_the_command_line(served):
    shown = served.ask(served.drop({"config.json": '{"model_type": "convnext", "num_stages": 4}'}))
    assert "this page runs no model's code" in shown["marks"]["faults"]["model"]


def test_uploads_are_limited_and_stay_in_their_folder(served):
    headers = {"Content_Type": "application/json", "Content_Length": str(MAX_REQUEST_BYTES + 1)}
    assert served.request("POST", "/_dash-update-component", **headers)[0].status == 413
    assert f"at most {MAX_FILES} files" in served.drop({f"{n}.log": "x" for n in range(MAX_FILES + 1)})
    assert dict(parse_qsl(served.drop({"../../../escaped.json": CONFIG})))["model"] == "escaped.json"
    assert [path.parent.name for path in served.folder.rglob("escaped.json")] == ["your-model"]
    assert "limit of 4,000 characters" in served.ask(JOB | {"set": "x" * 5000})["refusal"]


def test_the_dropped_files_end_with_the_server(start_server):
    with start_server() as server:
        server.drop({"config.json": CONFIG})
        assert list(server.folder.rglob("config.json"))
    assert server.process.returncode == 0
    assert not list(server.folder.iterdir())


def test_a_port_that_is_taken_gets_one_line(served):
    with pytest.raises(traincast.InputError, match=f"^--port: cannot listen on {served.port}: address already in use"):
        serving(served.port).__enter__()
