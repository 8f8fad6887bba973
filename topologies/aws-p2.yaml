# Devices, their peer-to-peer transfers and the network rate:
# AWS, "Linux accelerated computing instances" (awsdocs/amazon-ec2-user-guide@3a075fc9145f).
# Price: AWS's own table, aws/karpenter-provider-aws@265ee0ba5b8e (zz_generated.pricing_aws.go), made 2026-02-09.
# A price does not mean that it can be rented: see eksctl-io/eksctl, "Stop using P2 instances which will be retired".
# Assumed: the fabric. One switch stands for a cluster placement group. Link rates: parts/links.yaml.
description: AWS p2.8xlarge with 8 K80 dies on PCIe and 10 Gbit/s Ethernet
node:
  device: k80
  devices: 8
  link: pcie3             # not checked
  nics: 1                 # assumed
  sockets: 1              # assumed
  host_memory: 488 GiB    # not checked
  devices_per_switch: 8   # assumed: the devices reach each other without crossing a CPU
  price_per_hour: 7.20    # USD, on demand, us-east-1, 2026-02-09
network:
  shape: switch
  link: ethernet-10g
