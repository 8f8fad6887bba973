# No one product, and every figure is assumed: see rtx-4090-server.yaml.
extends: rtx-4090-server
description: A two-socket server with 8 RTX A6000 on PCIe and one 25 Gbit/s Ethernet NIC
node:
  device: rtx-a6000
