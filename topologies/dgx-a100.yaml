# Devices, NVSwitch, NICs and sockets: NVIDIA's system description in mlcommons/training_results_v0.7@c66406115bb3
# (NVIDIA/systems/dgxa100_n20_ngc20.06_pytorch.json).
# PCIe generation: an owner's NCCL topology dump (NVIDIA/nccl, "Question on DGX A100 GPU topologies").
# Link rates: parts/links.yaml.
description: NVIDIA DGX A100 with 8 A100 (40 GB), NVSwitch and 8 rails of HDR InfiniBand
node:
  device: a100
  devices: 8
  link: nvlink3
  nics: 8                 # one for each device; the storage NICs are left out
  pcie: pcie4
  sockets: 2
  host_memory: 1024 GiB   # not checked
  devices_per_switch: 2   # not checked
network:
  shape: rail             # meant as NVIDIA's SuperPOD; not checked against its reference architecture
  link: infiniband-hdr
  nodes_per_leaf: 20      # half the ports of a 40-port switch; not checked
