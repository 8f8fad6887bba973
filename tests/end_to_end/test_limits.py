"""Each limit is refused by the real command, in a process that may use only so much memory and CPU time."""

import gzip
import json
import os
import resource

import pytest
from typer.testing import CliRunner

from traincast import InputError
from traincast.cli.main import app

MIB = 2**20
STUDY = "workloads: resnet50\ntopology: dgx-a100\n"
EVENT = b'{"ph":"X","cat":"cpu_op","name":"aten::mm","pid":1,"tid":1,"ts":1,"dur":1},'
RUN, INSPECT, IMPORT = ["run"], ["inspect"], ["topology", "import", "-o", "out.yaml"]
PREDICT = ["predict", "resnet50", "--topology"]


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


@pytest.fixture
def under_caps(traincast, tmp_path):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves address space
    return lambda *words, status: traincast(*words, status=status, cwd=tmp_path, env=environment, preexec_fn=capped)


def bomb(start, piece):
    """Return a few megabytes that unpack to 4 GiB."""
    return gzip.compress(start) + gzip.compress(piece * (16 * MIB // len(piece))) * 256


def aliases(levels=12):
    lines = [f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, levels)]
    return "\n".join(["a0: &a0 [x, x]", *lines])


def entities():
    nested = "".join(f'<!ENTITY e{level} "{f"&e{level - 1};" * 10}">' for level in range(1, 12))
    return f'<!DOCTYPE system [<!ENTITY e0 "ha">{nested}]><system version="1">&e11;</system>'


def graph(hosts, switches="s"):
    links = [{"between": [hosts, switches]}]
    return json.dumps({"network": {"shape": "graph", "link": "roce-25g", "hosts": [hosts], "links": links}})


def sofa():
    header = b"timestamp,event,duration,deviceId,copyKind,payload,bandwidth,pkt_src,pkt_dst,pid,tid,name,category\n"
    return bomb(header, b"1,1,1,0,0,0,0,0,0,1,1,kernel,0\n")


MODEL = ["predict", "-t", "dgx-a100"]
CONFIG = '{"model_type": "gpt2", "n_layer": %d, "n_embd": 64, "n_head": 2, "vocab_size": 100}'
CASES = {
    "devices": (RUN, "a.yaml", lambda: STUDY + "nodes: 1000000\n", "4,194,304 devices"),
    "nodes": (RUN, "a.yaml", lambda: STUDY + "nodes: 2000000000\n", "1048576"),
    "devices in a node": (PREDICT, "a.yaml", lambda: "node: {devices: 2000000000, link: nvlink4}", "128"),
    "sweep points": (
        RUN,
        "a.yaml",
        lambda: STUDY + "sweep: " + json.dumps({key: [*range(1, 1001)] for key in ("nodes", "batch", "accumulation")}),
        "limit of 200,000",
    ),
    "YAML size": (RUN, "a.yaml", lambda: STUDY + "#" * 17 * MIB, "larger than the limit"),
    "YAML values": (RUN, "a.yaml", lambda: "a: [" + "1," * 7 * MIB + "]", "limit of 1,000,000 values"),
    "YAML nesting": (RUN, "a.yaml", lambda: "a: " + "[" * 40 + "]" * 40, "limit of 32"),
    "YAML nesting without end": (RUN, "a.yaml", lambda: "a: " + "[" * MIB, " nest"),
    "YAML aliases": (RUN, "a.yaml", aliases, "aliases expanded"),
    "YAML alias of itself": (RUN, "a.yaml", lambda: "a: &a [*a]", "aliases expanded"),
    "YAML alias of itself, after much else": (
        RUN,
        "a.yaml",
        lambda: aliases(6) + "\nb: &b [*a5, *a5, *a5, *a5, *b]",
        "limit of 1,000,000 values",
    ),
    "trace of spaces": (INSPECT, "a.json.gz", lambda: bomb(b'{"traceEvents":[', b" "), "limit"),
    "trace of events": (INSPECT, "a.json.gz", lambda: bomb(b'{"traceEvents":[', EVENT), "150 times its size"),
    "SQLite trace": (INSPECT, "a.sqlite.gz", lambda: bomb(b"SQLite format 3\0", b"\0"), "150 times its size"),
    "SOFA trace": (INSPECT, "a.csv.gz", sofa, "150 times its size"),
    "workload": (
        ["predict", "-t", "dgx-a100"],
        "a.json.gz",
        lambda: gzip.compress(b'{"format": "traincast-workload",' + b" " * 300 * MIB, 1),
        "when unpacked",
    ),
    "config size": (MODEL, "config.json", lambda: CONFIG % 2 + " " * 17 * MIB, "larger than the limit"),
    "config layers": (MODEL, "config.json", lambda: CONFIG % 10**9, "from 1 to 1,024"),
    "XML entities": (IMPORT, "a.xml", entities, "entities"),
    "host range": (IMPORT, "a.conf", lambda: "SwitchName=s Nodes=n[1-999999999999]", "1,048,576 hosts"),
    "host ranges multiplied": (IMPORT, "a.conf", lambda: "SwitchName=s Nodes=" + "n[1-999]" * 6, "1,048,576 hosts"),
    "host names": (IMPORT, "a.conf", lambda: "SwitchName=s Nodes=" + "n" * MIB + "[1-1000000]", "253 characters"),
    "cables": (PREDICT, "a.yaml", lambda: graph("n[1-100000]", "s[1-100000]"), "262,144 cables"),
    "table rows": (
        ["extrapolate"],
        "a.csv",
        lambda: "model,batch_per_gpu,nodes,gpus,samples_per_s\n" + "a,1,1,1,1\n" * MIB,
        "100,000 rows",
    ),
}


@pytest.mark.parametrize(("command", "name", "content", "words"), CASES.values(), ids=CASES)
def test_a_file_past_a_limit_is_refused(under_caps, tmp_path, command, name, content, words):
    made = content()
    (tmp_path / name).write_bytes(made if isinstance(made, bytes) else made.encode())
    done = under_caps(*command, name, status=2)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert name in done.stderr or name.removesuffix(".yaml") + ":" in done.stderr
    assert words in done.stderr
    assert len(done.stderr) < 400
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_million_devices_run_under_the_same_caps(under_caps):
    done = under_caps(*PREDICT, "dgx-h100", "--nodes", 131072, "--json", status=0)
    assert json.loads(done.stdout)[0]["devices"] == 1_048_576


def test_a_thousands_comma_in_a_list_is_not_read_as_two_sizes(under_caps, tmp_path):
    (tmp_path / "a.yaml").write_text(STUDY + "sweep:\n  nodes: [512, 1,024]\n")
    assert 'a.yaml:4: nodes: "024" starts with a zero' in under_caps("run", "a.yaml", status=2).stderr


SMALL = "gpt-125m:layers=4 -t dgx-a100 --nodes 1"
PLAN = f"plan {SMALL} --global-batch 8 --set tp=1 --set pp=1"
SETTINGS = {
    f"predict {SMALL} --tp 5000": "--tp: .* 4096",
    f"predict {SMALL} --tp {10**12}": "--tp: 1000000000000 is far too large",
    f"predict {SMALL} --pp 257": "--pp: .* 256",
    f"predict {SMALL} --pp 2 --set virtual_stages=257": "virtual_stages: .* 256",
    f"predict {SMALL} --pp 2 --global-batch {10**9}": "limit of 16,384",
    f"predict {SMALL} --global-batch 64 --set accumulation=3": "8 replicas of 3 micro-batches each",
    f"predict {SMALL} --sequence {10**7}": "--sequence: .* 4194304",
    f"predict {SMALL} --set accumulation=16385": "accumulation: .* 16384",
    f"predict {SMALL} --set node.nvlink_domain={10**7}": "nvlink_domain: .* 4194304",
    f"predict {SMALL} --set goodput.restart=5min": "needs the length of training",
    f"{PLAN} --top 51": "--top: .* 50",
    f"{PLAN} --tokens 300": "less than one step of 16,384",
    f"{PLAN} --tokens 1B --set goodput.spare_nodes={10**7}": "spare_nodes: .* 1048576",
    f"{PLAN} --tokens 1B --set goodput.restart=1000000d": "hardly advance.* restart",
}


@pytest.mark.parametrize(("command", "words"), SETTINGS.items())
def test_a_setting_past_its_limit_is_refused(command, words):
    with pytest.raises(InputError, match=words):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)


def test_an_overlong_pipeline_is_refused_before_its_passes_are_listed(under_caps):
    layout = ["--pp", 256, "--nodes", 32, "--set", "accumulation=16384", "--set", "schedule=gpipe"]
    assert "limit of 300,000" in under_caps(*MODEL, "gpt-125m:layers=256", *layout, status=2).stderr
