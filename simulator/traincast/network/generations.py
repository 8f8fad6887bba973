"""A GPU's generation and the links that it can have: from the catalogue, or inferred where no GPU is named."""

from dataclasses import dataclass

from traincast.devices.catalogue import catalogue
from traincast.devices.device import Device

# For each architecture, oldest first: its usual training GPU, and the Gbit/s of the NICs sold with it.
_TYPICAL = {
    "pascal": ("p100", 100),
    "volta": ("v100", 100),
    "ampere": ("a100", 200),
    "hopper": ("h100", 400),
    "blackwell": ("b200", 400),
    "ada": ("l40s", 200),
    "cdna3": ("mi300x", 400),
    "cdna2": ("mi250x", 200),
    "cdna4": ("mi355x", 400),
}


@dataclass(frozen=True)
class Generation:
    architecture: str = "unknown"
    compute_capability: int | None = None  # NVIDIA's, times ten: 90 for Hopper
    link: str = ""  # between GPUs: `nvlink1` to `nvlink5`, `xgmi`, or empty for none
    lanes: int = 0  # the most that one GPU has
    link_bandwidth: float = 0.0  # the data sheet's bytes/s in each direction, over all lanes
    sxm: bool = False  # its board always has that link (SXM, OAM); on a PCIe card it takes an optional bridge
    pcie: str = "pcie3"
    peer_to_peer: bool = True  # over PCIe
    nic_gbits: int = 100

    @property
    def nvlink(self) -> str:
        return self.link if self.link.startswith("nvlink") else ""


UNKNOWN = Generation()


def _of_device(device: Device) -> Generation:
    """What a user's device file leaves unsaid is taken from its architecture's usual GPU."""
    name, nic_gbits = _TYPICAL.get(device.architecture, ("", UNKNOWN.nic_gbits))
    typical = catalogue().get(name, device)
    linked = typical if device.link is None else device
    return Generation(
        architecture=device.architecture,
        compute_capability=device.compute_capability or typical.compute_capability,
        link=linked.link or "",
        lanes=(device.lanes or typical.lanes or 0) if linked.link else 0,
        link_bandwidth=(device.link_bandwidth or typical.link_bandwidth or 0.0) if linked.link else 0.0,
        sxm=device.sxm,
        pcie=device.pcie or typical.pcie or UNKNOWN.pcie,
        peer_to_peer=device.peer_to_peer,
        nic_gbits=nic_gbits,
    )


GENERATIONS = {architecture: _of_device(catalogue()[name]) for architecture, (name, _) in _TYPICAL.items()}


def generation_of(
    device: Device | None, *, link: str = "", lanes: int = 0, pcie: str = "", nic_gbits: float = 0
) -> Generation:
    """Return the device's generation. With no device, return the likeliest by the first clue given.

    The clues are the name of the link between GPUs, a GPU's NVLink lanes, its PCIe, and the rate of one NIC.
    """
    if device:
        return _of_device(device)
    if named := next((known for known in GENERATIONS.values() if link and known.link == link), None):
        return named
    boards = [known for known in GENERATIONS.values() if known.nvlink]
    if lanes:
        return next((known for known in boards if lanes <= known.lanes), boards[-1])
    since_volta = boards[1:]  # Pascal came with the same PCIe and NICs, and is the rarer
    if pcie:
        return next((known for known in since_volta if pcie <= known.pcie), boards[-1])
    if nic_gbits:
        return next((known for known in since_volta if round(nic_gbits, -1) <= known.nic_gbits), boards[-1])
    return UNKNOWN


def is_sxm(device: Device | None) -> bool:
    """Whether the device sits on a board with NVLink, and not in a PCIe slot."""
    return bool(device and device.sxm and generation_of(device).nvlink)
