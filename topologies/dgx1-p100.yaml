# Devices, cube mesh, NICs and sockets: NVIDIA, "NVIDIA DGX-1: The Fastest Deep Learning System" (its opening).
# Assumed: the PCIe tree and the CPU, as in dgx1-v100.yaml.
# Link rates: parts/links.yaml.
description: NVIDIA DGX-1 with 8 P100, an NVLink cube mesh and 4 EDR InfiniBand NICs
node:
  device: p100
  devices: 8
  link: nvlink1
  nics: 4                 # one on each PCIe switch
  pcie: pcie3             # assumed
  sockets: 2
  host_memory: 512 GiB    # not checked
  devices_per_switch: 2   # assumed
  socket_bandwidth: 6 GB/s  # Broadwell, in NCCL 2.27.7's src/graph/topo.h
network:
  shape: switch           # assumed: stands for any fabric that is not oversubscribed
  link: infiniband-edr
