"""Each format's variants, and imports checked against what their GPU can have."""

from pathlib import Path

import pytest

from traincast.calibration.timing import communicator
from traincast.engine.simulate import transfer_s
from traincast.errors import InputError
from traincast.network.cluster import Cluster
from traincast.network.load import load_topology

FILES = Path(__file__).parent / "files"
DGX = load_topology("dgx-h100")


def text_of(name):
    return (FILES / name).read_text()


def gib_s(topology, nodes=1, per_node=None):
    return transfer_s(communicator(topology, nodes, per_node, "nccl").collective("all-reduce", 2**30))[0]


def says(topology, words):
    return any(words in note for note in topology.notes)


def matrix(count, cell):
    names = [f"GPU{at}" for at in range(count)]
    rows = [[names[a], *("X" if a == b else cell(a, b) for b in range(count))] for a in range(count)]
    return "\n".join("\t".join(row) for row in [["", *names], *rows]) + "\n"


@pytest.mark.parametrize("device", ["mi300x", None])
def test_rccls_xgmi_links_join_the_gpus(imported, device):
    assert gib_s(imported(text_of("xgmi.xml"), device=device)) == pytest.approx(5.99e-3, rel=0.1)  # measured


def test_virtual_interfaces_are_no_nics(imported):
    topology = imported(text_of("virtual_nics.xml"))
    assert (topology.node.nics, topology.network.link.bandwidth) == (1, 1e9 / 8)
    assert gib_s(topology, 8) >= 9
    assert says(topology, "Not used: the virtual interfaces tunl0")


def test_a_bond_or_a_virtual_machines_only_interface_is_a_nic(imported):
    text = text_of("virtual_nics.xml")
    bonded = imported(text.replace('"tunl0" dev="1" speed="10000"', '"bond0" dev="1" speed="50000"'))
    assert (bonded.node.nics, bonded.network.link.bandwidth) == (1, 50e9 / 8)
    alone = imported("\n".join(line for line in text.splitlines() if "eno1" not in line).replace("cali0001", "eth0"))
    assert (alone.node.nics, says(alone, "eth0 is taken at 10 Gbit/s")) == (1, True)


def test_the_numbering_of_the_gpus_does_not_change_the_speed(imported):
    in_order, alternate = (gib_s(imported(text_of(f"numbered_{how}.xml"))) for how in ("in_order", "alternately"))
    assert alternate == pytest.approx(in_order)
    assert alternate == pytest.approx(1.75 * 2**30 * 1.2 / 16e9, rel=0.05)  # a ring crosses the sockets' link once


def test_the_rates_that_nccls_xml_states_are_used(imported):
    efa = imported(text_of("efa200.xml"))
    assert (efa.network.link.name, efa.node.nics, efa.node.device) == ("efa-400g", 4, "l40s")
    assert says(efa, "l40s has only pcie4")
    assert imported(text_of("efa200.xml").replace("400000", "200000")).network.link.bandwidth == 200e9 / 8
    narrow = imported(text_of("x4.xml"))
    assert (narrow.node.link.bandwidth, says(narrow, "PCIe 4 x4")) == (24e9 / 4, True)


def test_a_nic_in_a_narrow_slot_carries_only_what_the_slot_does(imported):
    text = text_of("x4.xml").replace('width="4"', 'width="16"').replace('width="16"><nic>', 'width="8"><nic>')
    link = imported(text).network.link
    assert (link.bandwidth, link.bandwidth * link.payload_share) == (50e9, pytest.approx(12e9))


def test_ports_that_nccl_fused_count_once_and_an_unknown_speed_is_no_error(imported):
    port = '<net name="mlx5_0" dev="0" speed="400000" gdr="1"/>'
    fused = port + port.replace("mlx5_0", "mlx5_1") + '<net name="mlx5_0+mlx5_1" dev="2" speed="800000" gdr="1"/>'
    assert imported(text_of("x4.xml").replace(port, fused)).network.link.bandwidth == 800e9 / 8
    assert says(imported(text_of("x4.xml").replace("400000", "-1")), "No file gives the network's speed")


def test_missing_gpudirect_is_kept_and_what_is_not_read_is_listed(imported):
    topology = imported(text_of("x4.xml").replace('gdr="1"/></nic>', 'gdr="0" maxconn="64"/></nic><pcilink/>'))
    assert topology.node.gpu_direct is False
    assert "Not used: <pcilink>, net maxconn." in topology.notes


def test_a_dump_of_several_hosts_is_one_node_in_an_nvlink_domain(imported):
    link = '<nvlink target="fffffff:ff:ff.0" count="18" tclass="0x068000"/>'
    gpus = "".join(f'<pci busid="{at}" class="0x030200"><gpu dev="{at}" sm="100">{link}</gpu></pci>' for at in range(4))
    hosts = "".join(f'<cpu host_hash="0x{at}" numaid="0">{gpus}</cpu>' for at in range(3))
    node = imported(f"<system>{hosts}</system>").node
    assert (node.devices, node.link.name, node.nvlink_domain) == (4, "nvlink5", 12)


def test_a_gpu_off_nvlink_is_named_and_the_others_keep_their_own_lanes(imported):
    topology = imported(text_of("one_gpu_off_nvlink.txt"), device="b200")
    assert (topology.node.link.lanes, topology.node.nvlinks) == (18, None)
    assert gib_s(topology, 1, 4) == pytest.approx(1.5 * 2**30 / 721.8e9, rel=0.15)
    assert says(topology, "GPU 7 is cut off from NVLink")


def test_a_matrix_is_held_to_what_its_gpu_can_have(imported):
    too_many = imported(text_of("four_nv18.txt"), device="a100")
    assert (too_many.node.link.bandwidth, says(too_many, "18 links on a GPU that can have 12")) == (240e9, True)
    assert says(imported(matrix(8, lambda a, b: "NV17" if 2 in (a, b) else "NV18")), "GPU 2 has fewer")
    assert says(imported(text_of("geforce.txt"), device="h100"), "h100 has nvlink4, and the file shows none")
    for device in ("rtx-4090", "mi300x"):
        with pytest.raises(InputError, match=f"shows NVLink between its GPUs, which {device} lacks"):
            imported(text_of("four_nv18.txt"), device=device)


def test_geforce_cards_have_no_peer_to_peer(imported):
    topology = imported(text_of("geforce.txt"), device="rtx-2080-ti")
    assert (topology.node.peer_to_peer, says(topology, "no peer-to-peer")) == (False, True)
    assert gib_s(topology) == pytest.approx(0.2686, rel=0.2)  # measured
    assert says(imported(text_of("geforce.txt")), "which GeForce cards lack")


def test_other_matrices_and_the_gpus_name_are_read_from_the_same_paste(imported):
    links, tree = matrix(4, lambda a, b: "NV4"), matrix(4, lambda a, b: "PIX" if a // 2 == b // 2 else "SYS")
    node = imported(f"GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-1)\n{links}$ nvidia-smi topo -mp\n{tree}").node
    assert (node.device, node.link.name, node.sockets, node.devices_per_switch) == ("a100-80gb", "nvlink3", 2, 2)
    no_peers = matrix(4, lambda a, b: "CNS")
    assert imported(tree + no_peers, device="l40s").node.peer_to_peer is False
    with pytest.raises(InputError, match="is the matrix of nvidia-smi topo -p2p"):
        imported(no_peers)


def test_a_gb200_tray_is_part_of_a_rack_or_of_a_slurm_block(imported):
    node = imported(text_of("four_nv18.txt"), device="gb200").node
    assert (node.devices, node.link.lanes, node.nvlink_domain) == (4, 18, 72)
    blocks = "BlockName=a Nodes=n[1-9]\nBlockName=b Nodes=n[10-18]"
    assert imported(text_of("four_nv18.txt"), blocks, device="gb200").node.nvlink_domain == 36


def test_amds_tables_join_the_pairs_that_are_one_hop_apart(imported):
    text = text_of("rocm_smi.txt")
    topology = imported(text, device="mi300x")
    assert topology.node.link.name == "xgmi"
    assert topology.node.nvlinks == tuple(tuple(int(a != b) for b in range(4)) for a in range(4))
    amd_smi = text[text.index("Link Type") :].replace("Link Type between two GPUs", "LINK TYPE TABLE:")
    assert imported(amd_smi.replace("GPU", "0000:0c:00.").replace(" 0 ", "SELF"), device="mi300x").node == topology.node
    far = text.replace("GPU0   0            15", "GPU0   0            30").replace("GPU1   15", "GPU1   30")
    assert imported(far, device="mi250x").node.nvlinks[0] == (0, 0, 1, 1)
    with pytest.raises(InputError, match="expected the row of GPU3"):
        imported(text.rstrip()[:-20])


@pytest.mark.parametrize(
    ("name", "hosts", "per_leaf", "unused"),
    [("topology.yaml", 8, 4, None), ("empty_block.conf", 36, 18, "spare"), ("scontrol.txt", 18, 6, "LinkSpeed")],
)
def test_slurms_formats_put_each_host_on_its_leaf_alone(imported, name, hosts, per_leaf, unused):
    topology = imported(text_of(name), like=DGX)
    network = topology.network
    assert (network.shape, network.nodes, network.nodes_per_leaf) == ("leaf-spine", hosts, per_leaf)
    told = " ".join(note for note in topology.notes if note.startswith("Not used"))
    assert unused in told if unused else not told


def test_the_default_of_several_yaml_topologies_is_imported(imported):
    blocks = (
        "- topology: racks\n  block:\n    block_sizes: [2]\n    blocks:\n      - block: b1\n        nodes: n[1-2]\n"
    )
    topology = imported(f"- topology: plain\n  flat: true\n{blocks}{text_of('topology.yaml')}")
    assert (topology.network.nodes, says(topology, "Not used: the topologies plain, racks")) == (8, True)
    assert Cluster(imported(blocks), 2).size == 2
    for text, cause in (
        ("- topology: plain\n  flat: true", "no tree or block"),
        (blocks + " x: [", r"txt:7: not valid"),
    ):
        with pytest.raises(InputError, match=cause):
            imported(text)


def test_included_files_are_read_from_beside_the_one_that_names_them(imported, folder):
    (folder / "leaves.conf").write_text("SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n[3-4]\n")
    assert imported(f"Include {folder}/elsewhere/leaves.conf\nSwitchName=top Switches=a,b").network.nodes == 4
    for name, cause in (
        ("gone.conf", '0.txt:1: the included file "gone.conf" is missing'),
        ("0.txt", "included twice"),
    ):
        with pytest.raises(InputError, match=cause):
            imported(f"include {name}\nSwitchName=c Nodes=n5")


def test_files_past_the_limits_are_refused(imported, folder):
    for at in range(257):
        (folder / f"{at}.conf").write_text(f"SwitchName=s{at} Nodes=n{at}")
    too_much = {
        "limit of 256 included files": "Include *.conf",
        "larger than the limit": text_of("topology.yaml") + "#" * 2**20,
        "nests too deep": "- topology: " + "[" * 1000,
        "limit of 64 matrices": text_of("geforce.txt") * 65,
    }
    for cause, text in too_much.items():
        with pytest.raises(InputError, match=cause):
            imported(text)
