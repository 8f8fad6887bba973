# Megatron-LM's weak scaling on Selene, from 1.7 billion parameters on 32 A100s to a trillion on 3,072, beside what was
# measured. The table (images/cases_april2021.png) and its layouts (sc21/run_table_1.sh) are from
# NVIDIA/Megatron-LM@38879f8b3f0e. The measurements change no prediction here, but they are among the published runs
# that the frameworks' defaults were fitted to; benchmarks/README.md has the errors with each source left out.
title: Megatron-LM's weak scaling, predicted and measured
topology: dgx-a100
device: a100-80gb
framework: megatron-legacy
precision: fp16
sequence: 2048
attention: standard
sequence_parallel: false
recompute: full
strategy: ddp
measured: measured/megatron-weak-scaling.csv
fit_to_measured: false
workloads:
  - {name: GPT 1.7B, workload: "gpt:layers=24,hidden=2304,heads=24,vocabulary=51200",
     nodes: 4, tp: 1, pp: 1, batch: 16, global_batch: 512}
  - {name: GPT 3.6B, workload: "gpt:layers=30,hidden=3072,heads=32,vocabulary=51200",
     nodes: 8, tp: 2, pp: 1, batch: 16, global_batch: 512}
  - {name: GPT 7.5B, workload: "gpt:layers=36,hidden=4096,heads=32,vocabulary=51200",
     nodes: 16, tp: 4, pp: 1, batch: 16, global_batch: 512}
  - {name: GPT 18B, workload: "gpt:layers=40,hidden=6144,heads=48,vocabulary=51200",
     nodes: 32, tp: 8, pp: 1, batch: 8, global_batch: 1024}
  - {name: GPT 39B, workload: "gpt:layers=48,hidden=8192,heads=64,vocabulary=51200",
     nodes: 64, tp: 8, pp: 2, batch: 4, global_batch: 1536}
  - {name: GPT 76B, workload: "gpt:layers=60,hidden=10240,heads=80,vocabulary=51200",
     nodes: 128, tp: 8, pp: 4, virtual_stages: 3, batch: 2, global_batch: 1792}
  - {name: GPT 145B, workload: "gpt:layers=80,hidden=12288,heads=96,vocabulary=51200",
     nodes: 192, tp: 8, pp: 8, virtual_stages: 2, batch: 2, global_batch: 2304}
  - {name: GPT 310B, workload: "gpt:layers=96,hidden=16384,heads=128,vocabulary=51200",
     nodes: 240, tp: 8, pp: 16, virtual_stages: 2, batch: 1, global_batch: 2160}
  - {name: GPT 530B, workload: "gpt:layers=105,hidden=20480,heads=128,vocabulary=51200",
     nodes: 315, tp: 8, pp: 35, virtual_stages: 3, batch: 1, global_batch: 2520}
  - {name: GPT 1T, workload: "gpt:layers=128,hidden=25600,heads=160,vocabulary=51200",
     nodes: 384, tp: 8, pp: 64, batch: 1, global_batch: 3072}
