# Devices, NVSwitch, NICs, PCIe generation and sockets: NVIDIA, "DGX H100/H200 User Guide", hardware overview.
# The fabric: NVIDIA, "DGX SuperPOD Reference Architecture Featuring NVIDIA DGX H100", network fabrics.
# Link rates: parts/links.yaml.
description: NVIDIA DGX H100 with 8 H100, NVSwitch and 8 rails of NDR InfiniBand
node:
  device: h100
  devices: 8
  link: nvlink4
  nics: 8                 # one for each device; the storage NICs are left out
  pcie: pcie5
  sockets: 2
  host_memory: 2048 GiB   # not checked
  devices_per_switch: 1   # not checked
network:
  shape: rail
  link: infiniband-ndr
  nodes_per_leaf: 32      # one scalable unit; a real SuperPOD gives one node's ports to its fabric manager
