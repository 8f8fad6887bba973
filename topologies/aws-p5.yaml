# Device and NIC counts, PCIe tree and sockets: aws/aws-ofi-nccl@8807ce1e084d (topology/p5.48xl-topo.xml).
# Network rate: aws/karpenter-provider-aws@9c68c87f33f8 (zz_generated.bandwidth.go).
# 80 GB H100s and NVSwitch: only third parties' quotations of AWS's instance-type pages.
# Price: AWS's own table, aws/karpenter-provider-aws@265ee0ba5b8e (zz_generated.pricing_aws.go), made 2026-02-09.
# AWS's list of 2026-10-22 gives the same, as read by a third party (cmanaha/tech-deep-dives@08d150c402d5).
# Assumed: the fabric. One switch stands for a cluster placement group. Link rates: parts/links.yaml.
description: AWS p5.48xlarge with 8 H100, NVSwitch and 3,200 Gbit/s of EFA
node:
  device: h100
  devices: 8
  link: nvlink4
  nics: 8                 # 32 NICs of 100 Gbit/s, four beside each device; assumed to act as one
  pcie: pcie5             # the NICs' links; assumed for the link from switch to socket
  sockets: 2
  host_memory: 2048 GiB   # not checked
  devices_per_switch: 1
  price_per_hour: 55.04   # USD, on demand, us-east-1, 2026-10-22
network:
  shape: switch
  link: efa-400g
