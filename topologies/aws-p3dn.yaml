# Devices, NVLink and network rate:
# AWS, "Linux accelerated computing instances" (awsdocs/amazon-ec2-user-guide@3a075fc9145f).
# One EFA: "Elastic Fabric Adapter", in the same guide (@0147f878dcba), which names GPUDirect RDMA for the p4d only.
# 32 GB a device: an nccl-tests log of this instance (zarzen/nccl-tests@150149d278a8).
# Assumed: the cube mesh and the PCIe tree, as in a DGX-1.
# Price: AWS's own table, aws/karpenter-provider-aws@265ee0ba5b8e (zz_generated.pricing_aws.go), made 2026-02-09.
# Assumed: the fabric. One switch stands for a cluster placement group. Link rates: parts/links.yaml.
description: AWS p3dn.24xlarge with 8 V100 (32 GB), an NVLink cube mesh and 100 Gbit/s EFA
notes: Published all-reduces on p3dn, with one GPU a node, took twice as long as simulated; calibrate before you decide.
node:
  device: v100-32gb
  devices: 8
  link: nvlink2
  nics: 1
  pcie: pcie3             # assumed
  gpu_direct: false
  sockets: 2              # assumed
  host_memory: 768 GiB    # not checked
  devices_per_switch: 2   # assumed
  price_per_hour: 31.212  # USD, on demand, us-east-1, 2026-02-09
network:
  shape: switch
  # The plugin reports 150 us here (aws/aws-ofi-nccl, src/platform-aws.c).
  link: {name: efa-100g, plugin_latency: 150 us}
