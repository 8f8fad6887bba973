# A node is one compute tray: it is what --nodes counts, what is priced, and what fails. 18 trays make a rack.
# Devices and NICs of a tray: Crusoe's system description in mlcommons/inference_results_v6.1 (GB200-NVL72).
# The rack and NDR: NVIDIA, Base Command Manager's manual, "NVLink Switch Integration".
# Assumed: the fabric, and that a device reaches its NIC as fast as through a PCIe switch. Link rates: parts/links.yaml.
description: NVIDIA GB200 NVL72 with trays of 4 GB200, NVLink across each rack of 72, and NDR InfiniBand between racks
node:
  device: gb200
  devices: 4
  link: nvlink5
  nvlink_domain: 72
  nics: 4
  pcie: pcie5             # assumed
  sockets: 2
  host_memory: 960 GiB    # not checked
  devices_per_switch: 1   # assumed
network:
  shape: switch           # assumed: stands for a fat tree that is not oversubscribed
  link: infiniband-ndr
