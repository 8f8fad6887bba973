import pytest

import traincast
from traincast.devices.op import Op
from traincast.workloads.workload import Gradient, Provenance, Workload
from traincast.workloads.workload_file import save_workload

FITTED = """
node: {devices: 1}
network: {shape: switch, link: {transport: rdma, bandwidth: 100G, efficiency: 0.8}}
calibration: {source: two logs, measured: [network], error: 0.05}
"""


@pytest.mark.parametrize(
    ("change", "basis"),
    [
        ({"placement": "random"}, "calibrated"),
        ({"network.link": "roce-25g"}, "projected"),
        ({"network.link.bandwidth": "400G"}, "projected"),
        ({"node.nics": 2}, "projected"),
    ],
)
def test_a_calibration_does_not_vouch_for_other_links(tmp_path, change, basis):
    (tmp_path / "fitted.yaml").write_text(FITTED)
    job = Workload(
        "job", "v100", (Op("b", "backward", "conv", 0.1),), (Gradient(10**8, 0),), Provenance("measured", "")
    )
    save_workload(job, tmp_path / "job.json")
    assert traincast.predict(tmp_path / "job.json", tmp_path / "fitted.yaml", 2, change)["basis"][0] == basis
