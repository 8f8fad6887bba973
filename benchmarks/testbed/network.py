"""A cluster on one machine: a network namespace for each node, in two racks, on links that `tc tbf` limits.

The bridges and the launcher have namespaces of their own. Nothing joins any of them to the machine's network, and
names resolve from a private hosts file only. Links add no delay beyond their queues, but for the one between the
racks when they stand for two sites.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
RACK_NODES = 4
NODES = 2 * RACK_NODES
BURST_BYTES = 128 * 1024  # two of TCP's largest offloaded packets: with less, tbf cuts them up, at great cost in CPU
SITE_BURST_BYTES = 32 * 1024  # between sites a link often stands idle, and each time a burst would pass for free
QUEUE_KIB = 4096  # of one port
LAUNCH_LIMIT_S = 1800

_PROGRAMS = ("ip", "tc", "mpirun", "unshare", "taskset")
# One thread a rank; and freed memory is kept, as a GPU's allocator keeps it, since a virtual machine is slow and
# erratic to hand out pages.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**36}:glibc.malloc.hugetlb=1",
}
_HOSTS = [*(f"node{node}" for node in range(NODES)), "launcher"]
# Stands in for ssh. `ip netns exec` gives the command private mounts, and `unshare` a host name of its own.
_AGENT = """#!/bin/sh
host=$1; shift
exec ip netns exec {prefix}-$host unshare --uts sh -ec "
mount --bind {folder}/hosts /etc/hosts; mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf; hostname $host; $*"
"""


class RunFailedError(Exception):
    """A command of the testbed failed; the message holds the end of its output."""


def missing() -> str | None:
    """Return why this machine cannot run the testbed, if it cannot."""
    if os.geteuid() != 0:
        return "making network namespaces needs root"
    if absent := [program for program in _PROGRAMS if not shutil.which(program)]:
        return f"not installed: {', '.join(absent)} (Debian's iproute2, openmpi-bin and util-linux have them)"
    probe = shlex.split("unshare --net tc qdisc add dev lo root tbf rate 1gbit burst 128k limit 1m")
    done = subprocess.run(probe, capture_output=True, text=True)
    return f"no network namespace with tbf can be made here: {done.stderr.strip()}" if done.returncode else None


def run(command: Sequence[object], text: str = "", **environment: str) -> None:
    words = [str(word) for word in command]
    variables = os.environ | _ENVIRONMENT | environment
    try:
        done = subprocess.run(
            words, input=text, capture_output=True, text=True, cwd=ROOT, env=variables, timeout=LAUNCH_LIMIT_S
        )
    except subprocess.TimeoutExpired:
        raise RunFailedError(f"{shlex.join(words)} did not end in {LAUNCH_LIMIT_S} s") from None
    if done.returncode:
        raise RunFailedError(f"{shlex.join(words)} failed:\n{(done.stdout + done.stderr)[-4000:]}")


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Network:
    prefix: str  # of its namespaces
    folder: str
    burst_bytes: int = BURST_BYTES

    def limit(self, gbit: float | None, uplink_gbit: float | None = None) -> None:
        """Set every node's link, and the link between the racks, in both directions. None lifts the limit."""

        def rule(device: str, rate: float | None) -> str:
            queue = f"tbf rate {rate * 1e9:.0f}bit burst {self.burst_bytes} limit {QUEUE_KIB}k" if rate else "pfifo"
            return f"qdisc replace dev {device} root {queue}\n"

        ports = [rule(f"node{node}", gbit) for node in range(NODES)]
        uplinks = [rule(f"uplink{rack}", uplink_gbit) for rack in (0, 1)]
        run(["tc", "-n", f"{self.prefix}-switch", "-batch", "-"], "".join(ports + uplinks))
        for node in range(NODES):
            run(["tc", "-n", f"{self.prefix}-node{node}", "-batch", "-"], rule("eth0", gbit))

    def delay(self, seconds: float) -> None:
        """Set the one-way delay between two sites."""
        Path(self.folder, "delay").write_text(str(seconds))

    def mpirun(self, nodes: Sequence[int], command: Sequence[object], *, pinned: bool = False) -> None:
        """Run one rank on each of `nodes`; with `pinned`, each on a core of its own."""
        agent, hosts = f"{self.folder}/agent", [f"node{node}" for node in nodes]
        launch = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", agent]
        launch += ["--mca", "plm_rsh_no_tree_spawn", "1", "--mca", "rtc", "^hwloc", "--leave-session-attached"]
        for rank, host in enumerate(hosts):
            pin = ["taskset", "-c", str(cores()[rank % len(cores())])] if pinned else []
            launch += [*([":"] if rank else []), "-n", "1", "--host", host, *pin, *map(str, command)]
        meeting = {"MASTER_ADDR": hosts[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "eth0"}
        run([agent, "launcher", shlex.join(launch)], **meeting)


@contextlib.contextmanager
def built(*, sites: bool = False) -> Iterator[Network]:
    """Make the namespaces; afterwards end whatever still runs in them, and remove them."""
    with tempfile.TemporaryDirectory(prefix="traincast-") as folder, contextlib.ExitStack() as stack:
        network = Network(Path(folder).name, folder, SITE_BURST_BYTES if sites else BURST_BYTES)
        for name in ["switch", *_HOSTS]:
            run(["ip", "netns", "add", f"{network.prefix}-{name}"])
            stack.callback(_remove, f"{network.prefix}-{name}")
        _wire(network.prefix)
        if sites:
            wire = stack.enter_context(_part_sites(network))
            stack.callback(wire.kill)
        names = "".join(f"{_address(host)} {host}\n" for host in _HOSTS)
        Path(folder, "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        Path(folder, "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        Path(folder, "agent").write_text(_AGENT.format(prefix=network.prefix, folder=folder))
        Path(folder, "agent").chmod(0o700)
        yield network


def _address(host: str) -> str:
    return f"10.77.0.{_HOSTS.index(host) + 1}"


def _wire(prefix: str) -> None:
    lines = ["link add uplink0 type veth peer name uplink1"]
    for rack in (0, 1):
        lines += [f"link add rack{rack} up type bridge", f"link set uplink{rack} master rack{rack} up"]
    for number, host in enumerate(_HOSTS):
        lines += [f"link add {host} type veth peer name eth0 netns {prefix}-{host}"]
        lines += [f"link set {host} master rack{number // RACK_NODES % 2} up"]
    run(["ip", "-n", f"{prefix}-switch", "-batch", "-"], "\n".join(lines))
    for host in _HOSTS:
        lines = ["link set lo up", "link set eth0 up", f"address add {_address(host)}/24 dev eth0 noprefixroute"]
        lines += ["route add 10.77.0.0/24 dev eth0 congctl cubic"]  # Linux's default, whatever this machine's is
        run(["ip", "-n", f"{prefix}-{host}", "-batch", "-"], "\n".join(lines))


def _part_sites(network: Network) -> subprocess.Popen[bytes]:
    """Lead the link between the racks through a long cable. TCP's window is open from the start, as in a long job."""
    switch = f"{network.prefix}-switch"
    # Each direction's limit comes after the cable. Before it, the sender's TCP would see the queue and keep it short,
    # which it cannot do in a router.
    lines = ["link delete uplink0"]
    for rack in (0, 1):
        lines += [f"link add end{rack} up type bridge", f"tuntap add cable{rack} mode tap vnet_hdr"]
        lines += [f"link add uplink{rack} type veth peer name port{rack}", f"link set port{rack} master rack{rack} up"]
        lines += [f"link set {device}{rack} master end{rack} up" for device in ("uplink", "cable")]
    run(["ip", "-n", switch, "-batch", "-"], "\n".join(lines))
    settings = f"""
        sysctl net.ipv4.tcp_slow_start_after_idle=0 net.ipv4.tcp_rmem="4096 8388608 8388608"
        sysctl net.ipv4.tcp_wmem="4096 4194304 4194304"
        ip route change 10.77.0.0/24 dev eth0 congctl cubic initcwnd 3000 initrwnd 3000
        ip link set eth0 gso_max_size {network.burst_bytes // 2}
    """
    for host in _HOSTS:
        run(["ip", "netns", "exec", f"{network.prefix}-{host}", "sh", "-ec", settings])
    network.delay(0.0)
    wire = [sys.executable, "-m", "benchmarks.testbed.wire", "cable0", "cable1", f"{network.folder}/delay"]
    return subprocess.Popen(["ip", "netns", "exec", switch, *wire], cwd=ROOT, start_new_session=True)


def _remove(namespace: str) -> None:
    for pid in subprocess.run(["ip", "netns", "pids", namespace], capture_output=True, text=True).stdout.split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    subprocess.run(["ip", "netns", "delete", namespace], check=False)
