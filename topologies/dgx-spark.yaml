# The GB10, its shared memory and its NIC: NVIDIA, "DGX Spark User Guide", as quoted by ai-infrastructure.net.
# Assumed: the fabric, of which one cable joins two machines. Link rates: parts/links.yaml.
description: NVIDIA DGX Spark with one GB10 and a RoCE NIC of 200 Gbit/s
notes: The GB10's CPU and GPU share one memory, so offloading frees nothing, and the system takes some of it.
node:
  device: gb10
  devices: 1
  nics: 1
  pcie: pcie5
  host_memory: 8 GiB      # what the GPU cannot use, of 128
network:
  shape: switch
  link: roce-200g
