# No one product, and every figure is assumed: see rtx-4090-server.yaml.
extends: rtx-4090-server
description: A two-socket server with 8 RTX PRO 6000 Blackwell on PCIe and four RoCE NICs of 400 Gbit/s
node:
  device: rtx-pro-6000-server
  link: pcie5
  nics: 4
  devices_per_switch: 2
  host_memory: 1536 GiB
network:
  link: roce-400g
