"""A network of depthwise layers, recorded on fake tensors, against its published step."""

import sys

import pytest

from tracers.recordings import JOBS, TRACERS, run
from traincast.workloads.load import load_workload
from traincast.workloads.workload import lone_step_seconds

pytestmark = pytest.mark.frameworks


def test_efficientnet_takes_as_long_as_timm_measured(tmp_path):
    """262 ms for 384 images on an RTX 3090, in timm's table of training times. No figure was fitted to it."""
    pytest.importorskip("torchvision")
    run(*TRACERS, "trace", "--fake", "-o", tmp_path, "--", sys.executable, JOBS / "cnn.py", "efficientnet_b0", "384")
    assert lone_step_seconds(load_workload(tmp_path, device="rtx-3090")) == pytest.approx(0.262, rel=0.15)
