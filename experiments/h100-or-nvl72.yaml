# What does a rack-wide NVLink buy, for a dense model and for one with experts? Both machines run the same layouts here;
# `traincast plan` finds each machine's own best.
title: DGX H100 or GB200 NVL72?
sequence: 4096
batch: 1
global_batch: 2048
workloads:
  - {workload: llama-3-70b, tp: 4, pp: 4, virtual_stages: 5}
  - {workload: qwen-3-235b-a22b, tp: 2, ep: 32, pp: 8, virtual_stages: 2, embedding_slots: true,
     routing: balanced, recompute: full, recompute_share: 0.5}
sweep:
  nodes: [32, 64, 128]
  topology:
    - dgx-h100
    - extends: gb200-nvl72
      node: {devices: 8, nics: 8, nvlink_domain: 64}
      notes: A node of gb200-nvl72 is two trays here, so that both have 8 GPUs, and a job uses 64 of a rack's 72 GPUs.
