"""How well a step is moved to another GPU, batch or image size, against published measurements.

    python -m benchmarks.devices            prints each error beside its target; exits 1 if one is missed
    python -m benchmarks.devices --write    also rewrites the table in benchmarks/README.md
    python -m benchmarks.devices --refit    first remakes the learned factors and the pins that traincast ships

Reads $TRAINCAST_DATA/devices. Every prediction is made by `retarget` or `interpolate`, as a user's is.
"""

import argparse
import csv
import io
import json
import re
import sys
from collections import defaultdict
from itertools import permutations
from statistics import median

import numpy as np
from benchmarks.doc_tables import show_table, write_table
from benchmarks.pair_factors import learn_factors
from benchmarks.public_data import PUBLIC_DATA
from msgspec.structs import replace

from traincast.devices.catalogue import load_device, model_of
from traincast.devices.op import Op
from traincast.files.output import write_files
from traincast.workloads.cnns import DEFAULT_BATCH, recorded
from traincast.workloads.device_pairs import STEP_SIZES_S
from traincast.workloads.interpolate import interpolate
from traincast.workloads.load import load_workload
from traincast.workloads.retarget import project, retarget
from traincast.workloads.workload import Provenance, Workload, lone_step_seconds
from traincast.workloads.workload_file import DATA

FOUR_CNNS = ("resnet50", "inception3", "alexnet", "vgg16")
SOURCES_OF_CONSTANTS = ("v100", "a100", "h100")  # the GPUs that the data-sheet model's constants were fitted on
PROFILED_STEPS = 2  # PROFET's per-operation times add up to about two steps
TENSORFLOW_KINDS = {"Conv": "conv", "MatMul": "matmul", "Norm": "norm", "Pool": "pool", "Send|Recv": "copy"}


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def profet_steps(data):
    """Return {(gpu, model, image size, batch): Workload}, each made of one row alone."""
    rows = read_rows(data / "devices/profet_profiles.csv")
    kinds = {
        column: next((kind for pattern, kind in TENSORFLOW_KINDS.items() if re.search(pattern, column)), "elementwise")
        for column in rows[0]
        if column.startswith("Device_") and "IDLE" not in column
    }
    steps = {}
    for row in rows:
        seconds = defaultdict(float)
        for column, kind in kinds.items():
            seconds[kind] += float(row[column]) / 1e6 / PROFILED_STEPS
        step_s, busy_s = float(row["step_ms"]) / 1e3, sum(seconds.values())
        idle_s = float(row["Device_IDLE_us"]) / 1e6 / PROFILED_STEPS
        # The host's part is what the kernels leave of the step, but no more than the share that the profile saw idle.
        host_s = min(max(0.0, step_s - busy_s), step_s * idle_s / (idle_s + busy_s))
        ops = [Op(kind, "other", kind, time * (step_s - host_s) / busy_s) for kind, time in seconds.items()]
        ops = [Op("host", "other", "host", 0.0, launch_s=host_s), *ops[:-1], replace(ops[-1], sync=True)]
        gpu, size, batch = load_device(row["gpu"]).name, int(row["image_size"]), int(row["batch"])
        provenance = Provenance("measured", "PROFET")
        steps[gpu, row["model"], size, batch] = Workload(
            row["model"], gpu, tuple(ops), (), provenance, batch=batch, image_size=size
        )
    return steps


def gpu_pairs(steps):
    """Yield each ordered pair of GPUs with the jobs that ran on both."""
    for source, target in permutations(sorted({key[0] for key in steps}), 2):
        yield source, target, [(step, steps[target, *key[1:]]) for key, step in steps.items() if key[0] == source]


def ratio(predicted, measured):
    return lone_step_seconds(predicted) / lone_step_seconds(measured)


def across_measured_gpus(steps):
    """Predicted over measured, with the factors learned from the other 14 models."""
    ratios = []
    for source, target, jobs in gpu_pairs(steps):
        for model in sorted({job[0].name for job in jobs}):
            pairs = {(source, target): learn_factors([job for job in jobs if job[0].name != model])}
            held_out = [job for job in jobs if job[0].name == model]
            ratios += [ratio(retarget(here, load_device(target), pairs=pairs), there) for here, there in held_out]
    return ratios


def across_gpus_by_sheet(steps):
    """The same cases with no learned factors, to show what they add."""
    return [
        ratio(retarget(here, load_device(target), pairs={}), there)
        for _, target, jobs in gpu_pairs(steps)
        for here, there in jobs
    ]


def series(steps, axis):
    """Return the lists of steps that differ only in `axis`, smallest first."""
    groups = defaultdict(list)
    for (gpu, model, size, batch), step in sorted(steps.items()):
        groups[gpu, model, size if axis == "batch" else batch].append(step)
    return list(groups.values())


def between_sizes(steps, axis):
    """Every inner size of a series, from its smallest and largest alone."""
    return [
        ratio(interpolate([group[0], group[-1]], step.batch, step.image_size), step)
        for group in series(steps, axis)
        for step in group[1:-1]
    ]


def from_one_size(steps, axis):
    """Each size from the next smaller or larger one alone."""
    return [
        ratio(retarget(group[i], batch=group[j].batch, image_size=group[j].image_size), group[j])
        for group in series(steps, axis)
        for i, j in permutations(range(len(group)), 2)
        if abs(i - j) == 1
    ]


def single_gpu_rows(data):
    rows = [row for row in read_rows(data / "devices/single_gpu.csv") if row["flag"] != "outlier"]
    return [row | {"model": row["model"].replace("_v3", "3"), "xla": "xla=yes" in row["notes"]} for row in rows]


def lambda_runs(data, models):
    """Return {(model, precision, framework, xla): {gpu: its median row}} of the synthetic TensorFlow runs."""
    groups = defaultdict(lambda: defaultdict(list))
    for row in single_gpu_rows(data):
        if row["dataset"] == "lambda_tf" and row["model"] in models and "synthetic" in row["notes"]:
            groups[row["model"], row["precision"], row["framework"], row["xla"]][row["gpu"]].append(row)
    return {
        key: {
            gpu: sorted(rows, key=lambda row: float(row["samples_per_s"]))[len(rows) // 2] for gpu, rows in by.items()
        }
        for key, by in groups.items()
    }


def arithmetic(row):
    """TensorFlow runs fp32 as TF32 where it can, from 2.4 on, and in NVIDIA's 1.15 (the only 1.15 for Ampere)."""
    has_tf32 = row["framework"] in ("tensorflow 1.15", "tensorflow 2.4") and load_device(row["gpu"]).tf32_flops
    return "tf32" if row["precision"] == "fp32" and has_tf32 else row["precision"]


def measured_step(row):
    """Return the recorded CNN with a published step time spread over its operations."""
    step = recorded(row["model"])
    step = project(step, load_device(row["gpu"]), (int(row["batch"]), step.image_size, arithmetic(row)))
    level = float(row["step_ms"]) / 1e3 / step.compute_s
    return replace(step, ops=tuple(replace(op, seconds=op.seconds * level) for op in step.ops))


def moved_ratio(step, row):
    moved = retarget(step, load_device(row["gpu"]), batch=int(row["batch"]), precision=arithmetic(row), pairs={})
    return lone_step_seconds(moved) * 1e3 / float(row["step_ms"])


def unmeasured_gpu(data, precision, without=()):
    """Each GPU from its data sheet and each other GPU's run of the same model, framework version and XLA setting."""
    ratios = []
    for key, all_runs in lambda_runs(data, FOUR_CNNS).items():
        runs = {gpu: row for gpu, row in all_runs.items() if model_of(load_device(gpu)) not in without}
        for gpu, row in runs.items() if key[1] == precision else ():
            step = measured_step(row)
            ratios += [moved_ratio(step, other) for name, other in runs.items() if name != gpu]
    return ratios


def other_precision(data):
    """Each fp16 run from the same GPU's fp32 run."""
    groups = lambda_runs(data, FOUR_CNNS)
    return [
        moved_ratio(measured_step(groups[model, "fp32", *software][gpu]), row)
        for (model, precision, *software), runs in groups.items()
        for gpu, row in runs.items()
        if precision == "fp16" and gpu in groups[model, "fp32", *software]
    ]


def built_in_against_others(data):
    """The built-in workloads as shipped, against the one-GPU points of the scaling table that pin none of them."""
    points = defaultdict(list)
    for row in read_rows(data / "scaling/measurements.csv"):
        if row["gpus"] == "1" and "not stated" not in row["gpu"] and "lambda" not in row["source"]:
            length = re.search(r"seq_len=(\d+)", row["notes"])
            name = f"{row['model']}:sequence={length[1]}" if length else row["model"]
            key = (name, row["gpu"], int(row["batch_per_gpu"]), row["precision"], row["framework"])
            points[key].append(float(row["samples_per_s"]))
    ratios = defaultdict(list)
    for (name, gpu, batch, precision, _), rates in points.items():
        step_s = lone_step_seconds(load_workload(name, device=gpu, batch=batch, precision=precision))
        ratios[name in DEFAULT_BATCH].append(step_s * median(rates) / batch)
    return ratios[True], ratios[False]


def backward_spread_gap(data, model):
    """Return how far the built-in's backward pass is from a published per-layer profile, as a share of its length.

    For each gradient byte: the share of backward that has passed when it is ready, here against there; then the mean.
    """
    text = (data / f"layer-profiles/{model.replace('inception3', 'inception_v3')}.graph.txt").read_text()
    pattern = r"node(\d+) -- (\w+).*backward_compute_time=([\d.]+), activation_size=([\d.]+), parameter_size=([\d.]+)"
    layers = sorted(re.findall(pattern, text), key=lambda layer: -int(layer[0]))  # numbered as forward ran them
    seconds, activations, sizes = np.array([layer[2:] for layer in layers], dtype=float).T
    batch = round(activations[-1] / (3 * 4 * recorded(model).image_size ** 2))  # the last is the fp32 input
    workload = load_workload(model, batch=batch)
    passed = np.cumsum([op.seconds * (op.phase == "backward") for op in workload.ops])
    ready = passed[[gradient.ready_after for gradient in workload.gradients]] / passed[-1]
    shares = (np.arange(1000) + 0.5) / 1000

    def when_ready(times, gradient_bytes):
        return times[np.searchsorted(np.cumsum(gradient_bytes) / np.sum(gradient_bytes), shares)]

    ours = when_ready(ready, [gradient.bytes for gradient in workload.gradients])
    return float(np.abs(ours - when_ready(np.cumsum(seconds) / seconds.sum(), sizes)).mean())


def learned_pairs(steps):
    pairs = [
        {
            "from": source,
            "to": target,
            "factors": {kind: [float(f"{f:.3g}") for f in line] for kind, line in fit.items()},
        }
        for source, target, jobs in gpu_pairs(steps)
        for fit in [learn_factors(jobs)]
    ]
    head = {"source": "Fitted to ddps-lab/profet@e69477fe6ea4", "step_sizes_s": STEP_SIZES_S}
    return json.dumps(head)[:-1] + ', "pairs": [\n' + ",\n".join(map(json.dumps, pairs)) + "\n]}\n"


def published_pins(data):
    """One run without XLA for each model, GPU and precision: the median one under the newest TensorFlow."""
    chosen = {}
    for (model, precision, _, xla), runs in sorted(lambda_runs(data, DEFAULT_BATCH).items()):
        chosen |= {} if xla else {(model, load_device(gpu).name, precision): row for gpu, row in runs.items()}
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["model", "device", "precision", "batch", "step_ms", "software", "source"])
    for key, row in sorted(chosen.items()):
        software = row["framework"].replace("tensorflow", "TensorFlow")
        table.writerow([*key, row["batch"], row["step_ms"], software, row["source"].partition(".logs")[0] + ".logs"])
    return text.getvalue()


def errors_of(ratios):
    return np.abs(np.array(ratios) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--refit", action="store_true", help="remake the shipped factors and pins first")
    parser.add_argument("--write", action="store_true", help="rewrite the tables in benchmarks/README.md")
    data = PUBLIC_DATA
    asked = parser.parse_args()
    if not (data / "devices").is_dir():
        sys.exit(f"{data / 'devices'}: no such folder; set TRAINCAST_DATA")
    steps = profet_steps(data)
    if asked.refit:
        write_files({DATA / "pairs.json": learned_pairs(steps), DATA / "pins.csv": published_pins(data)}, marks=None)
    cnns, transformers = built_in_against_others(data)
    checks = [
        ("Another measured GPU, one model left out", across_measured_gpus(steps), np.mean, 0.12),
        ("Between two batch sizes", between_sizes(steps, "batch"), np.mean, 0.05),
        ("Between two image sizes", between_sizes(steps, "image_size"), np.mean, 0.08),
        ("An unmeasured GPU, fp32", unmeasured_gpu(data, "fp32"), np.median, 0.12),
        ("  without V100 and A100", unmeasured_gpu(data, "fp32", SOURCES_OF_CONSTANTS), np.median, 0.12),
        ("An unmeasured GPU, fp16", unmeasured_gpu(data, "fp16"), np.median, 0.18),
        ("  without V100 and A100", unmeasured_gpu(data, "fp16", SOURCES_OF_CONSTANTS), np.median, 0.18),
        ("PROFET's GPUs by data sheet alone", across_gpus_by_sheet(steps), None, None),
        ("The next batch size, from one", from_one_size(steps, "batch"), None, None),
        ("The next image size, from one", from_one_size(steps, "image_size"), None, None),
        ("fp16 from fp32", other_precision(data), None, None),
        ("Built-in CNNs against other software", cnns, None, None),
        ("Built-in BERT against published runs", transformers, None, None),
    ]
    print(f"{'':<44}{'cases':>6}{'mean':>8}{'median':>8}{'rms log':>9}  target")
    missed, rows = False, [["Case", "Cases", "Mean", "Median"]]
    for name, ratios, statistic, target in checks:
        errors, verdict = errors_of(ratios), ""
        if statistic:
            met = statistic(errors) < target
            missed |= not met
            verdict = f"  {statistic.__name__} under {target:.0%}: {'met' if met else 'MISSED'}"
        spread = np.sqrt(np.mean(np.log(ratios) ** 2))
        print(f"{name:<44}{len(errors):>6}{errors.mean():>8.1%}{np.median(errors):>8.1%}{spread:>9.2f}{verdict}")
        case = name.replace("  without", "The same without")
        rows.append([case, f"{len(errors):,}", f"{errors.mean():.1%}", f"{np.median(errors):.1%}"])
    if asked.write:
        write_table("moves", rows)
    print("Gap to published layer profiles, in when gradients are ready, as a share of backward:")
    gaps = [f"{backward_spread_gap(data, model):.1%}" for model in FOUR_CNNS]
    show_table("gaps", [FOUR_CNNS, gaps], asked.write)
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
