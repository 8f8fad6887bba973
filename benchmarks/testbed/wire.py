"""A long cable between two tap devices: every frame comes out a fixed time after it went in, and none is lost.

python -m benchmarks.testbed.wire TAP TAP FILE

The file holds the delay in seconds, and may change meanwhile. Not every kernel has netem, and VDE's wirefilter
drops frames in bursts, after which TCP takes minutes to open its window again.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

# From linux/if_tun.h. With a virtio header and offloads, TCP's 64 KiB packets pass whole.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_VIRTIO_HEADER, CHECKSUM_AND_SEGMENTATION = 0x5002, 0x3


def attach(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITH_VIRTIO_HEADER))
    fcntl.ioctl(tap, TUNSETOFFLOAD, CHECKSUM_AND_SEGMENTATION)
    return tap


def main(one: int, other: int, delay_file: int) -> None:
    under_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait_s = max(0.0, under_way[0][0] - time.monotonic()) if under_way else None
        for tap in select.select([one, other], [], [], wait_s)[0]:
            due = time.monotonic() + float(os.pread(delay_file, 32, 0) or 0)
            under_way.append((due, other if tap == one else one, os.read(tap, 2**17)))
        while under_way and under_way[0][0] <= time.monotonic():
            os.write(*under_way.popleft()[1:])


if __name__ == "__main__":
    main(attach(sys.argv[1]), attach(sys.argv[2]), os.open(sys.argv[3], os.O_RDONLY))
