# Devices, NVLink, NICs, PCIe generation and sockets: those of an HGX B200 server, from Nebius's system description in
# mlcommons/inference_results_v6.0 (nebius_b200_n1.json). Not checked against NVIDIA's guide to the DGX itself.
# Assumed: the PCIe tree and the fabric, as in dgx-h100.yaml. Link rates: parts/links.yaml.
description: NVIDIA DGX B200 with 8 B200, NVSwitch and 8 rails of NDR InfiniBand
node:
  device: b200
  devices: 8
  link: nvlink5
  nics: 8                 # one for each device; the storage NICs are left out
  pcie: pcie5
  sockets: 2
  host_memory: 2048 GiB   # not checked
  devices_per_switch: 1   # assumed
network:
  shape: rail             # assumed
  link: infiniband-ndr
  nodes_per_leaf: 32      # assumed
