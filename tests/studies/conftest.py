import pytest
import yaml

import traincast
from traincast.devices.op import Op
from traincast.workloads.workload import Gradient, Provenance, Workload
from traincast.workloads.workload_file import save_workload


@pytest.fixture
def study(tmp_path):
    """Run an experiment given as keys. `toy.json` computes for 100 ms, and then has 100 MB of gradients."""
    ops = (Op("f", "forward", "matmul", 0.04), Op("b", "backward", "matmul", 0.06))
    toy = Workload("toy", "v100", ops, (Gradient(10**8, 1),), Provenance("measured", "Made up."), batch=10, jitter=0.0)
    save_workload(toy, tmp_path / "toy.json")

    def run(output=None, **keys):
        (tmp_path / "study.yaml").write_text(yaml.safe_dump({"workloads": "toy.json"} | keys, sort_keys=False))
        return traincast.run(tmp_path / "study.yaml", output)

    return run
