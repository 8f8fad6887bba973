# Devices, NVLink and NICs: Microsoft, "NDasrA100_v4 sizes series" (MicrosoftDocs/azure-compute-docs@b3142446fda6).
# PCIe generation, tree and NUMA nodes: Azure/azhpc-images@8e9d055fb9e1 (topology/ndv4-topo.xml).
# Price: Microsoft's own table, Azure/karpenter-provider-azure@0499866a0874 (zz_generated.pricing.go), made 2023-12-18.
# Third parties quote the same figure from the Azure Retail Prices API on 2026-09-12 and 2026-11-20.
# Not checked: NVSwitch; Microsoft's page says only NVLink 3. Link rates: parts/links.yaml.
description: Azure ND96asr v4 with 8 A100 (40 GB), NVSwitch and 8 HDR InfiniBand NICs
node:
  device: a100
  devices: 8
  link: nvlink3
  nics: 8
  pcie: pcie4
  sockets: 4              # NUMA nodes; assumed to be two CPUs of two each
  host_memory: 900 GiB    # not checked
  devices_per_switch: 2
  price_per_hour: 27.197  # USD, pay as you go, East US, 2023-12-18
network:
  shape: switch           # assumed: stands for a fat tree that is not oversubscribed
  link: infiniband-hdr
