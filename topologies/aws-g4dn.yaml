# Device count, memory and network rate:
# AWS, "Linux accelerated computing instances" (awsdocs/amazon-ec2-user-guide@3a075fc9145f).
# The T4: "Install NVIDIA drivers on Linux instances", in the same guide (@0055ee04ffc3).
# This size can also use EFA (the guide's "Elastic Fabric Adapter", @0147f878dcba); the file describes it without.
# Price: AWS's own table, aws/karpenter-provider-aws@265ee0ba5b8e (zz_generated.pricing_aws.go), made 2026-02-09.
# Assumed: the fabric. One switch stands for a cluster placement group. Link rates: parts/links.yaml.
description: AWS g4dn.12xlarge with 4 T4 on PCIe and 50 Gbit/s Ethernet
node:
  device: t4
  devices: 4
  link: pcie3             # not checked
  nics: 1                 # assumed
  sockets: 1              # assumed
  host_memory: 192 GiB    # not checked
  devices_per_switch: 1   # assumed
  peer_to_peer: false     # assumed: the virtual machine's devices meet only in host memory
  price_per_hour: 3.912   # USD, on demand, us-east-1, 2026-02-09
network:
  shape: switch
  # A flow is capped at 10 Gbit/s in a placement group, and at 5 outside ("Amazon EC2 instance network bandwidth").
  # NCCL opens 16 sockets on AWS's NICs, in two threads; published runs show no more than the default thread's rate.
  link: {name: ethernet-50g, flow_bandwidth: 10 Gbit/s, sockets_per_thread: 16}
