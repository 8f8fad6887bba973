"""Topologies from operators' files."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from traincast.calibration.timing import communicator
from traincast.engine.simulate import transfer_s
from traincast.errors import InputError
from traincast.network.cluster import Cluster
from traincast.network.hostlist import expand_hosts
from traincast.network.importers.facts import host_lists
from traincast.network.load import load_topology
from traincast.network.shapes.graph import wiring_of

SMI = """\
\tGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tNIC1\tNIC2\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV4\tSYS\tSYS\tPIX\tSYS\tNODE\t0-7\t0
GPU1\tNV4\t X \tSYS\tSYS\tPIX\tSYS\tNODE\t0-7\t0
GPU2\tSYS\tSYS\t X \tPXB\tSYS\tPXB\tSYS\t8-15\t1
GPU3\tSYS\tSYS\tPXB\t X \tSYS\tPXB\tSYS\t8-15\t1
NIC0\tPIX\tPIX\tSYS\tSYS\t X \tSYS\tNODE
NIC1\tSYS\tSYS\tPXB\tPXB\tSYS\t X \tSYS
NIC2\tNODE\tNODE\tSYS\tSYS\tNODE\tSYS\t X
"""
XML = """\
<system version="1"><cpu numaid="0"><pci busid="a" class="0x060400">
  <pci busid="1" class="0x030200" link_speed="16.0 GT/s PCIe">
    <gpu dev="0" sm="80"><nvlink target="2" count="12" tclass="0x030200"/></gpu></pci>
  <pci busid="2" class="0x030200" link_speed="16.0 GT/s PCIe">
    <gpu dev="1" sm="80"><nvlink target="1" count="12" tclass="0x030200"/></gpu></pci>
  <pci busid="3" class="0x020000"><nic><net name="mlx5_0" speed="50000"/><net name="mlx5_1" speed="50000"/></nic></pci>
</pci></cpu></system>
"""
SLURM = """\
SwitchName=a Nodes=gpu[01-04]  # first rack
switchname=b nodes=gpu[05-07],\\
gpu08 LinkSpeed=100
SwitchName=top Switches=a,b
"""
IB = "".join(
    f'Switch\t36 "S-{leaf}"\t# "MF0;leaf{leaf}:SB7800/U1" port 0\n[9]\t"S-9"[{leaf}]\t# "spine" lid 9 4xFDR10\n'
    + "".join(f'[{at}]\t"H-{leaf}{at}"[1](0)\t# "n{leaf}{at} HCA-1" lid 3 4xEDR\n' for at in (1, 2))
    + f'[3]\t"H-{leaf}3"[1](0)\t# "MT4119 ConnectX5 Mellanox Technologies" lid 4 4xEDR\n\n'
    for leaf in (1, 2)
)
OTHERS = [
    (Path(__file__).parent / "files" / name).read_text() for name in ("rocm_smi.txt", "topology.yaml", "xgmi.xml")
]


def ring_s(topology, nodes):
    return transfer_s(communicator(topology, nodes, None, "ideal").collective("all-reduce", 1e9))[0]


def test_the_matrix_gives_nvlinks_switches_sockets_and_the_nics_near_devices(imported):
    topology = imported(SMI)
    node = topology.node
    assert (node.devices, node.nics, node.sockets, node.devices_per_switch) == (4, 2, 2, 2)
    assert node.nvlinks == ((0, 4, 0, 0), (4, 0, 0, 0), (0, 0, 0, 0), (0, 0, 0, 0))
    assert any("Left out 1 NIC" in note for note in topology.notes)


@pytest.mark.parametrize(("devices", "lanes", "switched"), [(8, 12, True), (4, 4, False)])
def test_equal_nvlinks_to_every_peer_are_a_switch_only_if_no_device_has_that_many(imported, devices, lanes, switched):
    names = [f"GPU{at}" for at in range(devices)]
    rows = [" ".join([one, *("X" if one == other else f"NV{lanes}" for other in names)]) for one in names]
    topology = imported("\n".join([" ".join(names), *rows]))
    assert (topology.node.link.name, Cluster(topology, 1).node_graph.has_nvswitch) == ("nvlink3", switched)
    assert ring_s(topology, 1) == pytest.approx(2 * (devices - 1) / devices / 240, rel=0.01)


def test_nccls_dump_gives_the_links_and_joins_a_nics_ports(imported):
    topology = imported(XML)
    assert (topology.node.devices, topology.node.nics, topology.node.pcie.name) == (2, 1, "pcie4")
    assert (topology.network.link.transport, topology.network.link.bandwidth) == ("rdma", 12.5e9)
    assert ring_s(topology, 1) == pytest.approx(1 / 240)


def test_an_even_slurm_tree_is_a_regular_shape_of_its_size_and_merges_with_a_node(imported):
    topology = imported(SLURM, SMI, device="A100")
    network = topology.network
    assert (network.shape, network.nodes, network.nodes_per_leaf) == ("leaf-spine", 8, 4)
    assert (topology.node.device, topology.node.devices, network.link.name) == ("a100", 4, "infiniband-hdr")
    assert imported(SLURM, like=load_topology("dgx-h100")).node == load_topology("dgx-h100").node


def test_an_uneven_slurm_tree_is_a_graph_that_is_not_oversubscribed(imported):
    topology = imported(SLURM.replace("01-04", "01-02"))
    assert sorted(rate for *_, rate in wiring_of(topology.network).trunks) == [2 * 12.5e9, 4 * 12.5e9]


def test_leaves_with_no_root_simulate_alone_and_are_refused_together(imported):
    topology = imported(SLURM.replace("SwitchName=top Switches=a,b", ""))
    assert ring_s(topology, 4) == pytest.approx(1.5 / 11.5, rel=1e-3)
    with pytest.raises(InputError, match="no path joins"):
        ring_s(topology, 5)


def test_ibnetdiscover_keeps_each_cables_rate(imported):
    topology = imported(IB)
    assert wiring_of(topology.network).hosts == ["n11", "n12", "n21", "n22"]
    assert ring_s(topology, 2) == pytest.approx(1 / (12.5 * 0.92), rel=1e-3)
    assert ring_s(topology, 4) == pytest.approx(1.5 / (5 * 0.92), rel=1e-3)  # over the 40 Gbit/s uplinks
    assert "Left out 2 adapters with no host name." in topology.notes


@pytest.mark.parametrize("text", [SMI, XML, SLURM, IB], ids=["smi", "xml", "slurm", "ib"])
def test_a_paste_with_prompts_colours_and_spaces_imports_the_same(imported, text):
    lines = "".join(f"\x1b[1m{line.lstrip().expandtabs()}\x1b[0m\r\n" for line in text.splitlines())
    assert imported(f"me@login:~$ cat file\n{lines}me@login:~$ ") == imported(text)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (['<!DOCTYPE system [<!ENTITY a "aaaa">]>' + XML], "entities"),
        ([XML[:200]], r"0.txt:3: not valid XML"),
        ([XML.replace('count="12"', 'count="-1"')], 'count="-1"'),
        ([SMI.replace("GPU3\tSYS\tSYS", "GPU3\tSYS\tQPI")], r'0.txt:5: "QPI" is no kind of link'),
        ([SMI.replace("GPU1\tNV4", "GPU1\tNV2")], "GPU0 to GPU1 is NV4, but GPU1 to GPU0 is NV2"),
        ([SMI[: SMI.index("NIC2\tNODE")]], "row of NIC2 is missing"),
        ([SLURM.replace("a,b", "a,c")], r'0.txt:4: the switch "c"'),
        ([SLURM.replace("a,b", "a,b,top")], "listed under itself"),
        ([SLURM.replace("01-04", "1-999999999")], "passes the limit"),
        ([IB.replace("4xFDR10", "")], r"0.txt:2: the link has no known rate"),
        ([SLURM, IB], "both describe the fabric"),
        ([SMI, XML], "describe two nodes"),
        (["hello"], "in no known format"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(imported, texts, message):
    with pytest.raises(InputError, match=message):
        imported(*texts)


@given(
    st.sampled_from([SMI, XML, SLURM, IB, *OTHERS]),
    st.floats(0, 1),
    st.integers(0, 40),
    st.text('09[],"<\n X-', max_size=3),
)
def test_a_damaged_file_simulates_or_is_refused(imported, text, where, length, filler):
    at = int(where * len(text))
    with contextlib.suppress(InputError):
        assert 0 < ring_s(imported(text[:at] + filler + text[at + length :]), 2) < 100


@given(st.lists(st.from_regex(r"(a|b-)[0-9]{0,3}", fullmatch=True), unique=True))
def test_host_lists_expand_to_the_same_names(hosts):
    assert [host for text in host_lists(hosts) for host in expand_hosts(text)] == hosts


def test_every_real_file_imports_and_simulates(data, imported):
    paths = [
        *(path for path in (data / "topologies").iterdir() if path.suffix != ".csv"),
        data / "sofa/nvlink_topo.txt",
    ]
    found = {path.stem: imported(path.read_text()) for path in paths}
    assert all(topology.notes and 0 < ring_s(topology, 2) < 1 for topology in found.values())
    ready = load_topology("aws-p4d").node
    assert found["nccl_aws-p4d"].node == ready.model_copy(update={"price_per_hour": None, "host_memory": None})
    assert found["smi_v100-cubemesh_1nic_spaces"].node.nvlinks is None  # the built-in cube mesh, lane for lane
    assert found["slurm_tree_3level_topograph"].network.nodes == 96
    assert len(wiring_of(found["ibnetdiscover_ndr-leafspine"].network).switches) == 31 + 9


def test_the_command_writes_a_file_that_predict_takes(traincast, tmp_path):
    (tmp_path / "smi").write_text(SMI)
    (tmp_path / "conf").write_text(SLURM)
    done = traincast("topology", "import", "smi", "conf", "--link", "roce-25g", "-o", "lab.yaml", cwd=tmp_path)
    assert "Assumed: Slurm does not count cables" in done.stdout
    answer = traincast("predict", "alexnet", "--topology", "lab.yaml", "--nodes", 8, "--json", cwd=tmp_path)
    assert json.loads(answer.stdout)[0]["devices"] == 32


def test_a_matrix_whose_last_columns_were_cut_off_is_refused(imported):
    with pytest.raises(InputError, match="NIC2 has a row and no column"):
        imported("\n".join("\t".join(line.split("\t")[:7]) for line in SMI.splitlines()))
    with pytest.raises(InputError, match="more cells than the header"):
        imported(SMI.replace("\tNIC2\tCPU Affinity\tNUMA Affinity", ""))


def test_without_affinities_the_nics_still_tell_the_sockets_apart(imported):
    rows = ["\tGPU0\tGPU1\tNIC0\tNIC1", "GPU0\tX\tNV4\tPIX\tSYS", "GPU1\tNV4\tX\tSYS\tPIX"]
    node = imported("\n".join([*rows, "NIC0\tPIX\tSYS\tX\tSYS", "NIC1\tSYS\tPIX\tSYS\tX"])).node
    assert (len({switch.socket for switch in node.pcie_switches}) if node.pcie_switches else node.sockets) == 2
