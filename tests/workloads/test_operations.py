"""Operator classes and costs, against torch's own FLOP counter and arithmetic shown here."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from traincast.workloads.from_trace.operator_costs import Cost, cost_of, kind_of


@pytest.mark.parametrize(
    ("operator", "kernel", "kind"),
    [
        ("aten::cudnn_convolution", "", "conv"),
        ("autograd::engine::evaluate_function: ConvolutionBackward0", "", "conv"),
        ("aten::addmm", "", "matmul"),
        ("AddmmBackward0", "", "matmul"),
        ("aten::upsample_bilinear2d", "", "other"),
        ("aten::_scaled_dot_product_flash_attention_backward", "", "attention"),
        ("aten::native_layer_norm_backward", "", "norm"),
        ("aten::linalg_vector_norm", "", "elementwise"),
        ("aten::max_pool2d_with_indices", "", "pool"),
        ("aten::clamp_min_", "", "elementwise"),
        ("aten::_foreach_add_", "", "elementwise"),
        ("aten::embedding_dense_backward", "", "embedding"),
        ("aten::copy_", "Memcpy HtoD (Pageable -> Device)", "copy"),
        ("aten::copy_", "Memcpy DtoD (Device -> Device)", "elementwise"),
        ("", "volta_sgemm_128x64_nt", "matmul"),
        ("", "sm90_xmma_wgrad_implicit_gemm_indexed_f32f32_tf32f32", "conv"),
        ("", "void cudnn::bn_bw_1C11_kernel_new<float>", "norm"),
        ("my::operator", "my_kernel", "other"),
    ],
)
def test_operators_and_kernels_fall_into_their_class(operator, kernel, kind):
    assert kind_of(operator, kernel) == kind


def test_a_strided_convolution_costs_what_its_output_takes():
    shapes, scalars = [[8, 3, 224, 224], [64, 3, 7, 7]] + [[]] * 7, ["", "", "", "[2, 2]", "[3, 3]", "[1, 1]", "False"]
    outputs = 8 * 64 * 112 * 112
    assert cost_of("aten::convolution", shapes, ["float"] * 2, scalars, set()) == Cost(
        flops=2 * outputs * 3 * 7 * 7, bytes=4 * (8 * 3 * 224 * 224 + outputs), fixed_bytes=4 * 64 * 3 * 7 * 7
    )


def test_a_weight_is_fixed_traffic_when_transposed_and_so_is_its_gradient():
    parameters, half = {(1000, 512)}, ["c10::Half"] * 3
    forward = cost_of("aten::addmm", [[1000], [32, 512], [512, 1000]], half, [], parameters)
    weight_gradient = cost_of("aten::mm", [[1000, 32], [32, 512]], half, [], parameters)
    assert (forward.shape.grows, weight_gradient.shape.grows) == ("m", "k")
    for one in (forward, weight_gradient):
        assert (one.flops, one.bytes, one.fixed_bytes) == (2 * 32 * 512 * 1000, 2 * 32 * (512 + 1000), 2 * 512 * 1000)


def test_a_grouped_product_gives_each_row_to_one_expert():
    cost = cost_of("aten::_grouped_mm", [[256, 64], [8, 64, 32], [8]], ["c10::BFloat16"] * 2 + ["int"], [], set())
    assert cost.flops == 2 * 256 * 64 * 32


def test_an_optimiser_update_does_not_grow_with_the_batch():
    lists = [[[10, 4], [10]], [[10, 4], [10]], []]
    cost = cost_of("aten::_foreach_add_", lists, ["TensorList", "TensorList", "Scalar"], [], {(10, 4), (10,)})
    assert cost == Cost(0, 0, 3 * 50 * 4)


def test_causal_attention_does_half_the_products():
    shapes = [[2, 4, 128, 64]] * 3 + [[]] * 3
    full, causal = (
        cost_of("aten::scaled_dot_product_attention", shapes, ["float"] * 3, ["", "", "", "", "0.", flag], set())
        for flag in ("False", "True")
    )
    assert full.flops == 2 * causal.flops == 2 * (2 * 2 * 4 * 128 * 128 * 64)


@pytest.mark.parametrize(
    ("operator", "shapes", "dtypes"),
    [
        ("aten::cudnn_convolution", [[8, 3, 32, 32], [4, 3, 3, 3]], ["float"] * 2),  # its stride was not recorded
        ("aten::max_pool2d_with_indices_backward", None, None),
        ("aten::_foreach_add_", [[], []], ["TensorList"] * 2),
        ("my::operator", [[8]], ["float"]),
    ],
)
def test_a_cost_that_the_record_does_not_settle_is_unknown(operator, shapes, dtypes):
    assert cost_of(operator, shapes, dtypes, None, set()) is None


def test_flops_of_a_profiled_step_equal_torchs_own_count():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, stride=2, padding=1),
        nn.Conv2d(8, 6, 3, dilation=2),
        nn.ConvTranspose2d(6, 4, 4, stride=2),
        nn.Flatten(2),
        nn.Conv1d(4, 5, 3, stride=3),
        nn.LazyLinear(7),
    )
    images = torch.ones(2, 3, 32, 32)
    model(images)
    with FlopCounterMode(display=False) as counter:
        model(images).sum().backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        model(images).sum().backward()
    counted = ("aten::convolution", "aten::convolution_backward", "aten::addmm", "aten::mm")
    calls = [event for event in profile.events() if event.name in counted]
    flops = sum(cost_of(e.name, e.input_shapes, [], e.concrete_inputs, set()).flops for e in calls)
    assert flops == counter.get_total_flops()


_JUNK = st.recursive(st.none() | st.integers(-3, 2**70) | st.floats() | st.text(max_size=3), st.lists, max_leaves=12)
_OPERATORS = "convolution convolution_backward addmm bmm linear max_pool2d embedding add_ cat _flash_attention_forward"


@given(st.sampled_from(_OPERATORS.split()), st.lists(_JUNK), st.lists(_JUNK), st.lists(_JUNK))
def test_damaged_arguments_give_no_cost_or_a_sane_one(operator, shapes, dtypes, scalars):
    cost = cost_of(f"aten::{operator}", shapes, dtypes, scalars, {(1,)})
    assert cost is None or all(0 <= value <= 1e24 for value in (cost.flops, cost.bytes, cost.fixed_bytes))
