import json
import subprocess
import sys
from pathlib import Path

import pytest

import traincast

STRATEGIES = {"plain": {}, "ddp": {}} | {
    f"zero{stage}": {"strategy": "fsdp", "zero_stage": stage} for stage in (1, 2, 3)
}


def estimate(model, strategy, nodes):
    settings = {"devices_per_node": 1, "batch": 2, **STRATEGIES[strategy]}
    settings |= {"framework": "pytorch", "sequence": 64} if model == "gpt-7b" else {}
    return traincast.predict(model, "dgx1-v100", 1 if strategy == "plain" else nodes, settings)["memory_bytes"][0]


def test_the_estimate_is_within_a_tenth_of_what_torch_holds(mpirun, tmp_path):
    """Most of AlexNet is one layer, so its peak under FSDP is set by the buffers of that unit."""
    jobs = ["resnet50 plain", "resnet50 ddp", "resnet50 zero3", "alexnet zero2", "alexnet zero3"]
    command = [*mpirun, "-n", "2", sys.executable, Path(__file__).with_name("hold_memory.py"), tmp_path / "store"]
    done = subprocess.run([*command, *jobs], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    held = json.loads(done.stdout.splitlines()[-1])
    assert {job: estimate(*job.split(), 2) for job in jobs} == pytest.approx(held, rel=0.10)


# The weights' bytes (torchvision's and GPT-3's counts), and the optimiser's states with the update's copy of one.
@pytest.mark.parametrize(
    ("model", "weights", "states"),
    [("resnet50", 4 * 25_557_032, 1), ("vgg16", 4 * 138_357_544, 1), ("gpt-7b", 4 * 6658e6, 3)],
)
def test_each_zero_stage_holds_less_unless_a_few_layers_are_the_whole_model(model, weights, states):
    ddp, zero1, zero2, zero3 = (estimate(model, name, 16) for name in ("ddp", "zero1", "zero2", "zero3"))
    # DDP's buckets go, and all but a sixteenth of the optimiser's state.
    assert ddp - zero1 == pytest.approx(weights * (1 + states * 15 / 16), rel=1e-3)
    assert ddp > zero2 > zero3
    # Stage 2 saves 14/16 of the weights' bytes, and stages its three largest units. VGG16's are 89% of it.
    assert (zero2 < zero1) == (model != "vgg16")
