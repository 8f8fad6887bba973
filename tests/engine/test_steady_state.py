import pytest
from hypothesis import given
from hypothesis import strategies as st

from traincast.config.settings import Settings
from traincast.devices.op import Op
from traincast.engine.simulate import simulate, simulate_together
from traincast.network.load import load_topology
from traincast.strategies.build import build_program, place
from traincast.workloads.load import load_workload
from traincast.workloads.workload import Provenance, Workload, lone_step_seconds


@pytest.mark.parametrize("strategy", ["ddp", "horovod", "byteps", "fsdp"])
@pytest.mark.parametrize("batch", [1, 16, 32, 256])  # from host-bound to device-bound
@pytest.mark.parametrize("topology", ["dgx-a100", "aws-p3dn"])
def test_the_step_reported_is_that_of_a_long_run(strategy, batch, topology):
    workload = load_workload("resnet50", device="a100", batch=batch, precision="fp16")
    program = build_program(place(workload, Settings(strategy=strategy), load_topology(topology), 2))
    assert simulate(program).step_s == pytest.approx(simulate_together([program], steps=10)[0].step_s, rel=1e-6)


@given(st.lists(st.tuples(st.floats(0, 2), st.floats(0.01, 2), st.booleans()), min_size=1, max_size=8))
def test_the_recurrence_for_a_lone_device_gives_the_engines_step(times):
    ops = tuple(Op("op", "forward", "other", seconds, launch_s, sync) for launch_s, seconds, sync in times)
    workload = Workload("toy", "a100", ops, (), Provenance("measured", ""))
    program = build_program(place(workload, Settings(), load_topology("dgx-a100"), 1, 1))
    assert simulate(program).step_s == pytest.approx(lone_step_seconds(workload))
