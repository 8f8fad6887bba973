"""What NCCL says of a run under NCCL_DEBUG=INFO, and what its environment variables imply."""

import re
from collections import Counter
from collections.abc import Mapping

from traincast.calibration.evidence import RunSetup
from traincast.network.links import Transport
from traincast.units import counted

VARIABLE = re.compile(r"\b(NCCL_\w{1,40})(?:=| set by environment to )[\"']?([^\s\"']{1,200}?)\.?(?=[\s\"']|$)")

_NETWORK = re.compile(r"(?:Using network |via NET/)(\w+)")
_RDMA = re.compile(r"IB|AWS|Libfabric|OFI|UCX|gIB|RDMA|NCCL_RDMA|GPUDirectTCPX|FasTrak", re.IGNORECASE)
_CONNECTION = re.compile(r"via NET/[^/\n]{1,40}/(\d{1,4})(.{0,30})")
_PORTS = re.compile(r"([\w.-]{1,80}):\d+:\d+ .{0,30}NET/IB : Using (.*)")
_ALGORITHMS = {
    "ring": "ring",
    "tree": "tree",
    "nvls": "nvls",
    "nvlstree": "nvls",
    "collnet": "sharp",
    "collnetdirect": "sharp",
    "collnetchain": "sharp",
}
_PROTOCOLS = {name: name for name in ("ll", "ll128", "simple")}


def setup_of(messages: str, variables: Mapping[str, str]) -> RunSetup:
    """Return the paths that a run took. NCCL's own messages count for more than the variables."""
    values = {name: value.lower() for name, value in variables.items()}
    connections = _CONNECTION.findall(messages)
    gpu_direct = any("GDRDMA" in rest for _, rest in connections) if connections else None
    if gpu_direct is None and values.get("NCCL_NET_GDR_LEVEL") in ("0", "loc"):
        gpu_direct = False
    peer_to_peer = True if "via P2P" in messages else False if "via SHM" in messages else None
    if values.get("NCCL_P2P_DISABLE") == "1":
        peer_to_peer = False
    domains = set(re.findall(r"\bMNNVL ([01])\b", messages))
    clique = re.search(r"\bMNNVL 1 .{0,60}cliqueSize (\d{1,5})", messages)
    return RunSetup(
        _transport(messages, values),
        len({nic for nic, _ in connections}) or None,
        gpu_direct,
        peer_to_peer,
        "1" in domains or "via P2P/MNNVL" in messages or (False if domains else None),
        int(clique[1]) if clique else None,
        _allowed(values.get("NCCL_ALGO", ""), _ALGORITHMS),
        _allowed(values.get("NCCL_PROTO", ""), _PROTOCOLS),
    )


def uneven_nics(messages: str) -> str:
    """Return a sentence that names the hosts on which NCCL found fewer RDMA ports than on the others, if any."""
    ports = {host: len(re.findall(r"\[\d+\]\w+:\d", listed)) for host, listed in _PORTS.findall(messages)}
    if len(set(ports.values())) < 2:
        return ""
    usual = max(Counter(ports.values()).items(), key=lambda each: each[::-1])[0]
    if not (short := [host for host, count in ports.items() if count < usual]):
        return ""
    found = f"{counted(ports[short[0]], 'RDMA port')} on {short[0]}"
    others = f" (and too few on {counted(len(short) - 1, 'other host')})" if short[1:] else ""
    return f"NCCL found {found}{others}, and {usual} on the rest: a NIC is missing or down."


def _transport(messages: str, variables: Mapping[str, str]) -> Transport | None:
    networks = set(_NETWORK.findall(messages))
    if "Socket" in networks or re.search(r"Selected provider is (?:tcp|sockets)", messages, re.IGNORECASE):
        return "tcp"
    if networks:
        return "rdma" if any(map(_RDMA.match, networks)) else None
    return "tcp" if variables.get("NCCL_NET") == "socket" or variables.get("NCCL_IB_DISABLE") == "1" else None


def _allowed(value: str, known: Mapping[str, str]) -> tuple[str, ...]:
    """Read `Ring,Tree` or `^LL128`. In `Ring;allreduce:Tree`, the entry for all-reduce replaces the general one."""
    entries = {scope: names for scope, _, names in (entry.rpartition(":") for entry in value.split(";"))}
    listed = entries.get("allreduce", entries.get("", ""))
    named = {known[name] for name in listed.lstrip("^").split(",") if name in known}
    return tuple(sorted(set(known.values()) - named if named and listed.startswith("^") else named))
