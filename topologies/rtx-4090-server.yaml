# No one product: the common two-socket server with eight cards, each in a slot of its own. Every figure is assumed.
# For fewer cards, use --devices-per-node. Link rates: parts/links.yaml.
description: A two-socket server with 8 GeForce RTX 4090 on PCIe and one 25 Gbit/s Ethernet NIC
node:
  device: rtx-4090
  devices: 8
  link: pcie4
  nics: 1
  sockets: 2
  devices_per_switch: 1
  host_memory: 512 GiB
network:
  shape: switch
  link: ethernet-25g
