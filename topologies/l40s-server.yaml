# No one product, and every figure is assumed: see rtx-4090-server.yaml.
extends: rtx-4090-server
description: A two-socket server with 8 L40S on PCIe and two RoCE NICs of 200 Gbit/s
node:
  device: l40s
  nics: 2
  devices_per_switch: 2
  host_memory: 1024 GiB
network:
  link: roce-200g
