# What a key means, where the code that declares it does not say. The keys themselves, their values, defaults and limits
# come from the code. A section is named for a class, a command's output, or a page.

Topology:
  version: Of the format.
  name: What results call it.
  description: One line about it.
  node: One node; see below.
  network: What joins the nodes; see below.
  placement: Nodes fill the leaves in order, are dealt out over them, or are drawn by `seed`.
  slow_nodes: Nodes or devices whose compute takes longer.
  degraded_links: NICs or uplinks that have lost bandwidth.
  purchase: What owning the cluster costs.
  collectives: How the collective library behaves here. `calibrate` writes it.
  calibration: What `calibrate` fitted this topology to.
Node:
  devices: How many it has.
  link: Between its devices. It is required with more than one.
  nics: They are spread evenly over the PCIe switches.
  sockets: Of an even PCIe tree. By default two, from four devices up.
  devices_per_switch: Of an even PCIe tree. By default two.
  socket_bandwidth: Between sockets. By default, that of the PCIe generation.
  price_per_hour: The rent of one node.
NodeLink:
  name: A [ready-made link](ready-made.md#links), which gives every figure that is left out. It may stand alone.
  kind: xGMI counts as `nvlink`.
  lanes: Of one device. An H800 or A800 uses only its own 8.
PcieSwitch:
  socket: The socket that it hangs on.
  devices: Its devices.
  nics: Its NICs.
Network:
  shape: On rails, each NIC of a node has a leaf of its own.
  link: One NIC and its cable.
  nodes_per_leaf: The nodes under one leaf switch.
  leaves_per_pod: The leaves under one group of spines.
  core_oversubscription: Bandwidth within a pod over the bandwidth out of it.
  nodes_per_router: Of a dragonfly.
  routers_per_group: Of a dragonfly.
  links: A graph's cables. A host's cables are its NICs, in the order listed.
NetworkLink:
  name: A [ready-made link](ready-made.md#links), which gives every figure that is left out. It may stand alone.
  transport: IPoIB is `tcp`.
  nic_price: "Bought: one NIC."
  cable_price: "Bought: one cable."
GraphLink:
  count: Parallel cables.
NodeKind:
  count: Its nodes.
  extends: The topology that lends its node, NICs and price.
  node: As above; it may be left out, or give only what differs.
  network: Only its `link`; it may be left out.
  purchase: What owning these nodes costs.
SlowNode:
  node: Its number.
DegradedLink:
  node: Its number. Give this or `leaf`.
Purchase:
  node_watts: What one node draws.
  price_per_kwh: Of electricity.
Calibration:
  source: The logs.
  measured: The kinds of link that they crossed.
_DeviceFile:
  version: Of the format.
  name: What results call it.
  extends: A GPU of the catalogue. Only what differs is then given.
  architecture: Such as `ampere`. Links that are left out are those of its usual GPU.
  memory: As `nvidia-smi` shows it. It is required without `extends`, as the next two are.
  memory_bandwidth: Such as `900 GB/s`.
  fp32: The peak without tensor cores, such as `30 TFLOP/s`.
  tf32: The dense peak, at boost clock and with 32-bit accumulation.
  fp16: Likewise.
  bf16: Likewise.
  fp8: Likewise.
  power_w: The board's limit.
  host_bandwidth: Only where a link of its own joins it to the CPU, as on a GH200.
  sms: Its streaming multiprocessors.
  compute_capability: Such as 8.6. It chooses the coefficients of its kernels.
  sxm: It sits on an SXM or OAM board.
  link: To other GPUs.
  lanes: Of that link.
  link_bandwidth: In each direction, over all lanes.
  pcie: Its generation.
  peer_to_peer: It reaches other GPUs over PCIe without the host's memory.
  trains_like: How far its clocks fall in training, and how near older attention kernels come to its peak.
  source: Where the figures are from.
  factors: Measured over modelled time, by precision and class. `device fit` needs a trace to tell classes apart.
  floor_factor: The same for a kernel's least time. `device fit` needs two batch sizes for it.
  parameter_factor: The same for the traffic of parameters and optimiser state.
  product_factor: Only in files of earlier releases. It is read as a factor on `matmul`.
  fitted_on: The GPU measured. Traces from it keep their times on this device.

Study:
  version: Of the format.
  study: "`scaling`, `plan` or `shared-cluster`."
  title: Of the report. By default, the file's name.
Experiment:
  pricing: How [cost](../experiments.md#cost) is counted.
  epoch_samples: Samples in an epoch.
  epochs: The length of training, with `epoch_samples`.
Machine:
  name: What the report calls it.
  topology: In place of the study's.
  pricing: Likewise.
Plan:
  max_nodes: Unless `nodes` is given, sizes up to this are tried.
  deadline: Such as `30 d`. Like the other limits, it holds for the central prediction.
  min_efficiency: The least that a candidate must keep.
Named:
  name: What the report calls it.
InterferenceFile:
  jobs: They take nodes in this order. Each may have any setting.
AllocationFile:
  jobs: >-
    A list, or a CSV file with a row for each. There, `arrival_s`, `arrival_min`, `arrival_h` or `arrival_d` holds bare
    numbers.
  arrivals: Jobs drawn by a Poisson process.
  curves: Learning curves, by name.
  policies: By default, all.
TrainingJob:
  min_devices: The fewest with which it starts.
  final: The quality at which it ends.
Listed:
  arrival: Such as `2 h`.
Arrivals:
  count: Jobs to draw.
  seed: Of the draws.

# What a column holds // what is taken if it is empty.
columns:
  nodes, gpus: The size of the job, in all // Required
  samples_per_s, tokens_per_s, step_s: The measurement, over the whole job // It is predicted
  batch_per_gpu: The micro-batch // Required, except for a transformer
  model: >-
    A built-in name, or one such as `vgg19`, which borrows a relative's layers // ResNet50's layers, with a wide interval;
    it needs a measured row
  parameters: A count, such as `25e6` // The model's own
  series: Any name; its rows are fitted together // Rows that differ only in network, batch, size and settings
  sync: >-
    `ddp`, `horovod`, `fsdp`, `zero-1` to `zero-3`, `ps`, `byteps`, `local-sgd`, or `allreduce` for a framework's own //
    The framework's
  comm_library: "`nccl`, `gloo` or `mpi`; a version of Horovod stands for its `year` // `nccl`"
  topology: A ready-made name or a file, which the other columns then change // One switch, and that GPU's usual server
  gpu: A name from the catalogue // The first of V100, A100 and H100 that has the precision
  gpus_per_node_installed: A count // The most that the series uses
  intra_node: "`nvlink1` to `nvlink5`, `xgmi`, or `pcie3` to `pcie6` // What that GPU usually has"
  network: >-
    `ethernet-tcp`, `ipoib-tcp`, `roce`, `infiniband`, `efa`, `slingshot`, `tcpx`, `tcpxo` or `omnipath` // The InfiniBand
    sold with that GPU
  network_gbps, nics_per_node: A node's total rate, and its NICs // One NIC for two GPUs, or 10 Gbit/s for TCP
  fusion_mib: The bucket's size; 0 sends each tensor alone // The library's

annotations:
  ProfilerStep#N: A whole step.
  traincast::gradient#I: Gradient `I` of `parameters` has been accumulated, in each pass.
  traincast::forward#I: Block `I` starts its forward pass.
  traincast::backward#I: Block `I` starts its backward pass.
  traincast::input: The wait for a batch.
  traincast::closure: Forward and backward run inside an optimiser's step, as in Lightning.
  traincast::own-profiler#N: A step mark of the job's own idle profiler.
  traincast::unfinished: The step in which the job died.
Facts:
  run: An id that the ranks of one process group share.
  backend: "`gloo`, `nccl` or `null`."
  device: "`cpu`, or the driver's name for the GPU."
  wrapper: "`ddp`, `replicate`, `fsdp1`, `fsdp2`, `zero-redundancy`, `deepspeed` or `megatron`."
  reduce_dtype: In which gradients are reduced.
  accumulation: Passes for each update.
  bucket_bytes: DDP's limit, only if the job set it.
  groups: "`name`, `ranks` and `axis` of each process group that the rank is in."
  blocks: >-
    In forward's order: `name`, `is_layer`, and for one pass `parameter_bytes`, `frozen_bytes`, `tied_bytes`,
    `activation_bytes` and `output_bytes`.
  parameters: >-
    `name`, `shape`, `dtype` and `bytes` of each trainable tensor: whole under FSDP and ZeRO, but the rank's part under
    model parallelism. For FSDP 1, each unit's flat tensor.
  gradient_order: Indices into `parameters`, as their gradients became ready.
  buffer_bytes: What DDP broadcasts before forward, or would; one for each dtype.
  activation_bytes: Distinct storages saved for one backward pass, without parameters and buffers.
  optimizer_bytes: The optimisers' state and master weights, counted as `parameters` are.
  clock_offset_s: Add it to this rank's wall clock to get rank 0's.
  unprofiled_step_s: Each step that was timed with the profiler off. On a GPU, by CUDA events.
  unprofiled_compute_s: Its start to its last gradient, without input.
  unprofiled_input_wait_s: Its wait for input.
  input: "`workers`, `prefetch` (batches, of all workers), `batch_s` (between two batches) and `batches_per_step`."
  counters: >-
    Lists of one length, sampled every 50 ms while profiling and else every 500: `time_s`, `cpu_percent`, `memory_bytes`,
    `gpu_percent`, `gpu_memory_bytes`; and `disk_read`, `disk_write`, `net_sent`, `net_received`, `ib_sent` and
    `ib_received`, each with `_bytes_per_s`.
  complete: Every planned step was recorded with its passes.
FakeRecording:
  format: "`traincast-fake`."
  facts: As in a trace folder, without what is measured.
  operations: One for each kernel; see below.
  memory: For each block, the bytes `saved` for backward and the most `working` besides, each with its `fixed_` part.
  notes: What was left out or assumed.
FakeCall:
  shapes: Of its arguments. With `dtypes` and `scalars`, they give its FLOPs.
  fixed_bytes: Read and written, of tensors shaped like a weight.
  launch: "`eager`, `compiled` or `graph`."
Workload:
  ops: In order; see below.
  gradients: "In the order they become ready: `bytes`, and `ready_after`, an index into `ops`."
  provenance: "`basis` (measured, calibrated or projected), `source`, `notes`, and the `error` that widens intervals."
  exchanges: Collectives other than those of gradients, each on an `axis`.
  blocks: The modules that a pipeline may separate, with their operations, weights and saved activations.
  traced: How the traced job ran, and what it sent.
  sharding: How the model is already split.
Op:
  seconds: On the device.
  launch_s: On the host.
  sync: The host waits for the device here.
  shape: Of a matrix product or an attention kernel, by which it is priced.

predict --json:
  nodes, devices, batch, global_batch: The size of the job.
  tp, pp, cp, ep, dp: Its layout.
  framework: The one that was given, or taken.
  step_s, samples_per_s, tokens_per_s: Over all GPUs. The last two are empty if the batch or the sequence is not known.
  efficiency: >-
    1 if N GPUs train N times as fast as one; with a `global_batch`, that one takes the whole batch. For a model that is
    split or too large for one GPU, it is against the same layout at the smallest size that holds it; under sharding, at
    the best size within one node.
  parameters: Of the whole model.
  mfu: >-
    3 times the forward FLOPs of a sample (2 with LoRA) times samples/s, over the GPUs' dense peak in the job's
    precision. Recomputation and masked attention scores do not count.
  compute_s, copy_s, straggler_s, input_s, host_s, bubble_s, exposed_comm_s: >-
    They add up to `step_s`. `copy_s` includes the framework's bookkeeping. `bubble_s` is the busiest stage's wait for the
    others when transfers take no time.
  hidden_comm_s: Time in transfers that did not lengthen the step.
  exposed_comm_by_axis: What the step saves as the transfers of `tp`, `cp`, `ep`, `pp` and `dp` become free, in that order.
  bottleneck: "In words: the largest loss, or `compute` if none reaches 5% of the step."
  busiest_link, busiest_link_utilisation: Its share of the step at full rate.
  link_bytes: What the busiest link of each kind carries in a step.
  basis: "`measured`, `calibrated` or `projected`: the weakest of the sources."
  memory_bytes: The fullest GPU's allocated peak.
  memory: "Its parts at that moment: {keys}."
  stage_memory: The same for each pipeline stage.
  device_memory_bytes: With the allocator's slack, the context and the communicators.
  host_memory_bytes: What offloading keeps in a node's own memory.
  fits, tight: "`fits` is empty where it cannot be told. A tight job does not fit at the high end of its interval."
  error: Why a row cannot run. It then has no figures.
  cost_per_hour: Empty without prices.
  train_s, train_cost, energy_kwh: With a length of training. Cooling is not counted.
  goodput, checkpoint_bytes, checkpoint_interval_s, spare_nodes: >-
    Where [failures are counted](../experiments.md#checkpoints-and-failures). Times and costs then include them.
plan --json, besides those of predict:
  settings: What `predict --set` takes to give this row.
  present, gain: With a job's own files, the last row is its present layout, and every row has its gain over that.
results.csv of a scaling study or a plan, besides those of predict:
  workload: The swept keys follow it. Keys that hold several figures, such as `memory`, are left out.
  cost_per_million_samples, epoch_s: With prices; with `epoch_samples`.
  purchase_cost: "With `pricing: buy`, the price of the hardware."
  measured_samples_per_s: Of a measured row.
  strong_efficiency: Of a measured row, where another has its global batch on one device.
  recommended, qualifies, misses, deadline_chance: In a plan.
results.csv of jobs with accuracy targets:
  acceptable_s, final_s: >-
    From the job's arrival to each target. The interval spans three schedules: at the predicted speeds, and with all at
    either end of theirs.
  end_s: From the first arrival to the job's end.
  alone_s: Time to its end, alone at its largest size.
  queued_s, undersized_s, resizing_s, network_s: The delay beyond that, by cause.
  delayed_for, delayed_for_s: The job that held most GPUs while this one had too few, and its part of the delay.
check --json:
  measured_step_s, expected_step_s, low_step_s, high_step_s: The log's step, and the predicted one with its interval.
  verdict: "`healthy`, `slow` or `implausible`."
  causes: Each with `cause`, `can_explain`, `seen_in_log`, `test`, `mild_step_s` and `severe_step_s`.
  changes: Each with `settings`, and a `gain` of 0.1 for a tenth more throughput.
  measured_memory_bytes, measured_reserved_bytes, expected_memory_bytes: As logged, if it was; and the predicted peak.
  model, devices, settings: The job as it was read.
  unmodelled: Its options that the prediction leaves out.
calibrate --json:
  figures: Each with `figure`, `prior` (the starting topology's), `value`, `determined` and `uncertainty`.
  findings: Each with `log` and `problem`.
collective --json:
  nodes, ranks, bytes: What was asked. Bytes are the whole buffer, as nccl-tests counts them.
  seconds, bus_bandwidth: As simulated.
  algorithm, protocol, reason: What the library chose, and why.
  limit: What limits it.
  basis: "`calibrated` or `projected`."
  candidates: "Each with {keys}. NCCL takes the lowest estimate, which need not be the fastest."
inspect --json:
  ranks, world_size: Ranks recorded, and ranks in the job.
  steps, step_s: The first rank's steps, and the step time. With no steps, the figures for a step are null.
  compute_s: A step's kernels other than communication, added up; on a CPU, its operators.
  replayed_step_s, unprofiled_step_s: The replay; the step without the profiler, from `traincast trace` only.
  parts_s: "A step's time: {keys}."
  bound: >-
    `compute`, unless one cause takes over 15% of the step: `input`; `host` (idle, with nothing launched); `stalls` (idle,
    though work was launched); `copy`; `communication`; or `waiting`, where over half of the time in collectives is spent
    waiting for other ranks.
  collectives_per_step, collective_bytes_per_step: Bytes are whole buffers, and null if any size is unknown.
  collectives: >-
    The first rank's, each with {keys}. The transfer is the shortest time among the ranks, and the waiting is the mean
    rank's time beyond that. With ranks missing, the transfer is an upper bound.
  overlap: The share of the time with a collective in flight in which the device also worked.
  waiting_share, straggler: >-
    The straggler is the rank that causes the most waiting, if that is over 2% of a step and 1.5 times an even share.
  operations: "Kernel time by the outermost operator that launched it: {keys}."
  traffic: "{keys}. A trace holds no routes, so all-to-all is taken as even and the rest as a ring."
  hints: "Each with {keys}. `added_s` is what is left of its gain on top of the larger ones."
  format, notes: The trace's format, and what was assumed in reading it.
  cannot_predict: Null, or what `predict` lacks.
  against: With `--against`, the same keys for the other trace.

limits:
  network.topology.MAX_DEVICES: Devices in a cluster, or in an NVLink domain
  config.settings.MAX_NODES: Nodes
  network.topology.MAX_DEVICES_PER_NODE: Devices, or NICs, in a node
  network.topology.MAX_GROUPS: Kinds of node
  network.shapes.graph.MAX_SWITCHES: Switches of a graph
  network.shapes.graph.MAX_CABLES: Cables of a graph
  config.settings.MAX_STAGES: "`pp`, or `virtual_stages`"
  config.settings.MAX_MICROBATCHES: Micro-batches in a step
  strategies.build.MAX_PIECES: Simulated passes and exchanges in a step
  workloads.load.MAX_BATCH: "`batch`"
  files.schema.MAX_COUNT: "`global_batch`"
  studies.experiment.MAX_POINTS: Points in a sweep
  studies.plan.layouts.MAX_TOP: Layouts that `plan` lists
  studies.shared_cluster.setup.MAX_NODES: Nodes of a shared cluster
  studies.shared_cluster.queue.MAX_JOBS: Jobs to schedule on it
  studies.shared_cluster.interference.MAX_JOBS: Jobs side by side on it
  studies.shared_cluster.contention.MAX_STEP_RATIO: The ratio of the steps of two contending jobs
  export.chakra.MAX_RANKS: Ranks of an export
  files.document.MAX_YAML_BYTES: A YAML file
  files.document.MAX_YAML_DEPTH: Its levels
  files.document.MAX_YAML_VALUES: Its values, once aliases are expanded
  files.table.MAX_TABLE_BYTES: A CSV table
  files.table.MAX_ROWS: Its rows
  files.table.MAX_COLUMNS: Its columns
  models.hugging_face.MAX_CONFIG_BYTES: A `config.json`
  launch.read.files.MAX_CONFIGURATION_BYTES: A launch script, or a framework's configuration
  files.text.MAX_TEXT_BYTES: A benchmark's log, or a topology dump
  calibration.readers.nccl_tests.MAX_RUNS: Runs in such a log
  calibration.evidence.MAX_ROWS: Rows in such a log
  network.importers.nccl_xml.MAX_XML_BYTES: NCCL's XML, which may declare no entities
  network.importers.slurm_yaml.MAX_BYTES: Slurm's `topology.yaml`
  network.importers.slurm.MAX_INCLUDES: Files that `topology.conf` includes
  workloads.workload_file.MAX_WORKLOAD_BYTES: A workload file
  traces.source.MAX_TRACE_BYTES: A trace file; past 64 MiB, at most 150 times its packed size
  traces.chrome.MAX_EVENT_BYTES: One of its events
  traces.read.MAX_FILES: Files in a trace folder
  traces.nsight.MAX_ROWS: Rows in a table of Nsight Systems
  traces.sofa.MAX_BYTES: A file of SOFA's
  traces.chakra_file.MAX_BYTES: A Chakra file
