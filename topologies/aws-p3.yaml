# Devices, NVLink and network rate:
# AWS, "Linux accelerated computing instances" (awsdocs/amazon-ec2-user-guide@3a075fc9145f).
# 16 GB a device and NVLink 2: AWS's announcement of the P3, in InfoQ's Chinese edition.
# Assumed: the cube mesh and the PCIe tree, as in a DGX-1.
# Price: AWS's own table, aws/karpenter-provider-aws@265ee0ba5b8e (zz_generated.pricing_aws.go), made 2026-02-09.
# A price does not mean that it can be rented: see dstackai/gpuhunt, "Drop AWS P3 instances" (2026-05-25).
# Assumed: the fabric. One switch stands for a cluster placement group. Link rates: parts/links.yaml.
description: AWS p3.16xlarge with 8 V100 (16 GB), an NVLink cube mesh and 25 Gbit/s Ethernet
node:
  device: v100
  devices: 8
  link: nvlink2
  nics: 1                 # assumed
  pcie: pcie3             # assumed
  sockets: 2              # assumed
  host_memory: 488 GiB    # not checked
  devices_per_switch: 2   # assumed
  price_per_hour: 24.48   # USD, on demand, us-east-1, 2026-02-09
network:
  shape: switch
  # A flow is capped at 10 Gbit/s in a placement group, and at 5 outside ("Amazon EC2 instance network bandwidth").
  # NCCL opens 16 sockets on AWS's NICs, in two threads; published runs show no more than the default thread's rate.
  link: {name: ethernet-25g, flow_bandwidth: 10 Gbit/s, sockets_per_thread: 16}
