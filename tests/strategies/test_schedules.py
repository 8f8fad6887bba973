"""Pipeline schedules against their papers' formulas and against torch.distributed.pipelining."""

from itertools import product
from types import SimpleNamespace

import pytest

from reference.cases import program, topology
from traincast.config.choices import SCHEDULE_RULES
from traincast.config.settings import Settings
from traincast.devices.op import Op
from traincast.engine.breakdown import break_down
from traincast.engine.scale_factors import NOMINAL
from traincast.engine.simulate import simulate
from traincast.errors import InputError
from traincast.strategies.build import place, stage_memories
from traincast.strategies.schedules.schedule import Pass, Pipeline
from traincast.strategies.schedules.table import SCHEDULES
from traincast.workloads.workload import Block, Gradient, Provenance, Traced, Workload

SWITCH = topology()


def model(layers, forward_s, input_s, weights_s):
    """Return equal layers that each save one byte, and whose transfers take no time."""
    ops = [Op("forward", "forward", "matmul", forward_s)] * layers
    ops += [Op("input", "backward", "matmul", input_s), Op("weights", "backward", "matmul", weights_s)] * layers
    starts = [3 * layers - 2 * (at + 1) for at in range(layers)]
    blocks = [
        Block(f"layer {at}", (at, at + 1), (start, start + 2), 4, activation_bytes=1, output_bytes=1, weight_ops=1)
        for at, start in enumerate(starts)
    ]
    return Workload(
        "layers",
        "v100",
        (*ops, Op("update", "optimizer", "elementwise", 0.0)),
        tuple(Gradient(4, start + 1) for start in reversed(starts)),
        Provenance("measured", ""),
        jitter=0.0,
        activation_bytes=layers,
        traced=Traced(copy_in_s=0.0, copy_out_s=0.0),
        blocks=tuple(blocks),
    )


def simulated(schedule, stages, virtual, microbatches, times):
    """`times` are those of a whole stage: forward, the input's gradient and the weights'."""
    workload = model(stages * virtual, *(seconds / virtual for seconds in times))
    layout = {"pp": stages, "schedule": schedule, "virtual_stages": virtual, "accumulation": microbatches}
    return simulate(program(workload, SWITCH, stages, **layout), record=True)


# Table 2 of arXiv:2401.10241, and section 2.2 of arXiv:2104.04473.
BUBBLES = {
    ("gpipe", 1): lambda p, f, b, w: (p - 1) * (f + b + w),
    ("1f1b", 1): lambda p, f, b, w: (p - 1) * (f + b + w),
    ("interleaved", 2): lambda p, f, b, w: (p - 1) * (f + b + w) / 2,
    ("interleaved", 3): lambda p, f, b, w: (p - 1) * (f + b + w) / 3,
    ("zb-1p", 1): lambda p, f, b, w: (p - 1) * (f + b - w),
    ("zb-2p", 1): lambda p, f, b, w: (p - 1) * (f + b - 2 * w),
}


@pytest.mark.parametrize(("schedule", "virtual"), BUBBLES)
@pytest.mark.parametrize(("stages", "microbatches"), [(2, 4), (4, 12), (5, 15)])
@pytest.mark.parametrize("times", [(1, 1, 1), (1, 1.2, 0.7)])
def test_the_bubble_is_the_papers(schedule, virtual, stages, microbatches, times):
    result, bubble_s = simulated(schedule, stages, virtual, microbatches, times), BUBBLES[schedule, virtual]
    assert result.step_s == pytest.approx(microbatches * sum(times) + bubble_s(stages, *times), rel=1e-6)
    assert break_down(result, NOMINAL).bubble_s == pytest.approx(bubble_s(stages, *times), abs=1e-4)


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 3), (4, 8), (5, 16)])
def test_zb_v_idles_only_until_the_first_forward_pass_arrives(stages, microbatches):
    """The paper's stages then start the next step one by one. PyTorch's wait for the gradients' norm, as ours do."""
    step_s = simulated("zb-v", stages, 2, microbatches, (1, 1, 1)).step_s
    assert step_s == pytest.approx(3 * microbatches + (stages - 1) / 2, rel=1e-6)


@pytest.mark.parametrize(
    ("schedule", "microbatches_held"),
    [
        ("gpipe", [12] * 4),
        ("1f1b", [4, 3, 2, 1]),
        ("interleaved", [5.5, 4.5, 3.5, 2.5]),  # p (1 + (p - 1) / (p v)) on the first stage: arXiv:2205.05198
        ("zb-1p", [4] * 4),
        ("zb-2p", [2 * 4 - 1] * 4),
        ("zb-v", [4] * 4),
    ],
)
def test_each_stage_holds_the_activations_that_the_papers_say(schedule, microbatches_held):
    job = place(model(8, 1, 1, 1), Settings(pp=4, schedule=schedule, accumulation=12), SWITCH, 4)
    assert [memory.activations / 2 for memory in stage_memories(job)] == microbatches_held


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_few_microbatches_never_deadlock(schedule):
    virtual = SCHEDULE_RULES[schedule].virtual_stages
    for stages, microbatches in product((2, 3, 5), (1, 2, 3, 4, 6)):
        step_s = simulated(schedule, stages, virtual, microbatches, (1, 1, 1)).step_s
        assert 3 * microbatches <= step_s <= 3 * (microbatches + stages - 1) + 1e-4


def test_rounds_that_cannot_be_equal_are_refused():
    with pytest.raises(InputError, match="the 9 micro-batches must be a multiple of pp"):
        SCHEDULES["interleaved"].passes(Pipeline(4, 2, 9), 0)


def torch_passes(actions):
    kinds = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}
    computed = [one for one in actions if one and one.computation_type.value in kinds]
    return [Pass(kinds[one.computation_type.value], one.stage_index, one.microbatch_index) for one in computed]


@pytest.mark.parametrize(
    ("schedule", "virtual", "theirs"),
    [
        ("interleaved", 2, "Interleaved1F1B"),
        ("interleaved", 3, "Interleaved1F1B"),
        ("zb-1p", 1, "InterleavedZeroBubble"),
        ("zb-1p", 2, "InterleavedZeroBubble"),
        ("zb-v", 2, "ZBVZeroBubble"),
    ],
)
def test_the_order_is_pytorchs(schedule, virtual, theirs):
    """PyTorch has no zb-2p."""
    from torch.distributed.pipelining.schedules import get_schedule_class

    for stages, microbatches in [(2, 2), (2, 8), (3, 9), (4, 3), (4, 10), (8, 32)]:
        own = SimpleNamespace(
            pp_group_size=stages,
            n_local_stages=virtual,
            num_stages=stages * virtual,
            _n_microbatches=microbatches,
            microbatches_per_round=microbatches // max(1, microbatches // stages),
        )
        for stage in range(stages):
            actions = get_schedule_class(theirs)._calculate_single_rank_operations(own, stage)
            assert SCHEDULES[schedule].passes(Pipeline(stages, virtual, microbatches), stage) == torch_passes(actions)


@pytest.mark.parametrize(("schedule", "theirs"), [("gpipe", "GPipe"), ("1f1b", "1F1B")])
def test_the_order_of_one_chunk_a_stage_is_pytorchs(schedule, theirs):
    """PyTorch lists the 1F1B order with its last stage's forward passes counted from one, yet runs them from zero."""
    from torch.distributed.pipelining.schedules import get_schedule_class

    for stages, microbatches in [(2, 2), (3, 7), (8, 32)]:
        own = SimpleNamespace(_num_stages=stages, _n_microbatches=microbatches)
        for stage, actions in get_schedule_class(theirs)._get_pipeline_order(own).items():
            listed = torch_passes(actions)
            if schedule == "1f1b" and stage == stages - 1:
                listed = [one._replace(microbatch=one.microbatch - (one.kind == "forward")) for one in listed]
            assert SCHEDULES[schedule].passes(Pipeline(stages, 1, microbatches), stage) == listed
