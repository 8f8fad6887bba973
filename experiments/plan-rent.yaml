# Which of PROFET's four one-GPU cloud instances, and how many, for 90 epochs of ImageNet?
# The instances are those of Lee, Hur, Park and Lee, "PROFET" (IEEE BigData, 2022).
# Prices: US dollars an hour, on demand in us-east-1, on 2026-02-09 (aws/karpenter-provider-aws@265ee0ba5b8e).
# Network: the baseline rates in aws/karpenter-provider-aws@9c68c87f33f8 (zz_generated.bandwidth.go). The advertised
# "up to" rates typically last 5 to 60 minutes (AWS, "Amazon EC2 instance network bandwidth"), and training takes hours.
# Retirements: docs/clusters.md.
study: plan
title: Renting for ResNet50
workloads: resnet50
epochs: 90
epoch_samples: 1281167
max_global_batch: 2048
deadline: 24 h
sweep:
  topology:
    - name: g3s.xlarge
      notes: AWS is reported to have retired the G3, P2 and P3 families; see that you can still rent them.
      node: {device: m60, devices: 1, price_per_hour: 0.75}
      # Assumed: as the p3.2xlarge. The EC2 user guide says 10 Gbit/s, but such small sizes typically only burst to that.
      network: {shape: switch, link: {transport: tcp, bandwidth: 2.5 Gbit/s}}
    - name: g4dn.xlarge
      node: {device: t4, devices: 1, price_per_hour: 0.526}
      network: {shape: switch, link: {transport: tcp, bandwidth: 5 Gbit/s}}    # up to 25
    - name: p2.xlarge
      notes: AWS is reported to have retired the G3, P2 and P3 families; see that you can still rent them.
      node: {device: k80, devices: 1, price_per_hour: 0.90}
      network: {shape: switch, link: ethernet-1g}   # assumed
    - name: p3.2xlarge
      notes: AWS is reported to have retired the G3, P2 and P3 families; see that you can still rent them.
      node: {device: v100, devices: 1, price_per_hour: 3.06}
      network: {shape: switch, link: {transport: tcp, bandwidth: 2.5 Gbit/s}}  # up to 10
