# Devices, NVSwitch and NICs: AWS, "Linux accelerated computing instances" (awsdocs/amazon-ec2-user-guide@3a075fc9145f).
# 40 GB a device: AWS, "Amazon EC2 P4d instances deep dive" (2020).
# PCIe generation, tree and sockets: aws/aws-ofi-nccl@2daf7d303aa1 (topology/p4d-24xl-topo.xml).
# Price: AWS's own table, aws/karpenter-provider-aws@265ee0ba5b8e (zz_generated.pricing_aws.go), made 2026-02-09.
# AWS's list of 2026-10-22 gives the same, as read by a third party (cmanaha/tech-deep-dives@08d150c402d5).
# Assumed: the fabric. One switch stands for a cluster placement group. Link rates: parts/links.yaml.
description: AWS p4d.24xlarge with 8 A100 (40 GB), NVSwitch and 4 EFA NICs of 100 Gbit/s
notes: Published all-reduces on two p4d nodes took a median 1.35 times as long as simulated; calibrate before you decide.
node:
  device: a100
  devices: 8
  link: nvlink3
  nics: 4
  pcie: pcie3
  sockets: 2
  host_memory: 1152 GiB   # not checked
  devices_per_switch: 2
  price_per_hour: 21.957642  # USD, on demand, us-east-1, 2026-10-22
network:
  shape: switch
  link: efa-100g
