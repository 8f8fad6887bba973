# Devices, cube mesh, NICs and sockets: NVIDIA, "NVIDIA DGX-1 with Tesla V100 System Architecture" (its abstract).
# 16 GB a device, and the CPU: NVIDIA's system description in mlcommons/training_results_v0.7@c66406115bb3
# (NVIDIA/systems/dgx1_ngc20.06_pytorch.json). There is also a model with 32 GB: device v100-32gb.
# PCIe tree: a DGX-1's nvidia-smi matrix in rapidsai/ucx-py@116f978a70b5 (docs/source/ucx-debug.rst).
# PCIe generation: an owner's NCCL topology dump (NVIDIA/nccl, "Understand the tree topology").
# Link rates: parts/links.yaml.
description: NVIDIA DGX-1 with 8 V100 (16 GB), an NVLink cube mesh and 4 EDR InfiniBand NICs
node:
  device: v100
  devices: 8
  link: nvlink2
  nics: 4                 # one on each PCIe switch
  pcie: pcie3
  sockets: 2
  host_memory: 512 GiB    # not checked
  devices_per_switch: 2
  socket_bandwidth: 6 GB/s  # Broadwell, in NCCL 2.27.7's src/graph/topo.h
network:
  shape: switch           # assumed: stands for any fabric that is not oversubscribed
  link: infiniband-edr
