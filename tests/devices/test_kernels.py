"""Kernel times by shape: physical limits on every GPU, and agreement with measured kernels."""

import json
from dataclasses import replace
from statistics import median

import pytest
from benchmarks import kernels as benchmark
from hypothesis import given
from hypothesis import strategies as st

from traincast.devices.catalogue import catalogue, load_device, tensor_share
from traincast.devices.kernels import COEFFICIENTS, attention_s, matmul_s
from traincast.devices.op import Op, Product
from traincast.devices.price import Pricer

A100, H100 = load_device("a100"), load_device("h100")
DEVICES = st.sampled_from(list(catalogue().values()))
SIZES = st.integers(1, 70_000)
HEADS = {"batch": 1, "heads": 32, "kv_heads": 8, "head_dim": 128, "value_dim": 128}


@given(DEVICES, st.sampled_from(["fp32", "tf32", "fp16", "fp8"]), SIZES, SIZES, SIZES)
def test_no_product_beats_the_peak_or_the_memory(device, precision, m, k, n):
    seconds = matmul_s(device, precision, m, k, n)
    assert seconds > 2 * m * k * n / device.peak_flops(precision)
    assert seconds > (m * k + k * n + m * n) / device.memory_bandwidth


@given(DEVICES, st.sampled_from(["fp16_flops", "memory_bandwidth", "power_w"]), SIZES, SIZES, SIZES)
def test_a_better_figure_never_slows_a_kernel(device, figure, m, k, n):
    better = replace(device, **{figure: getattr(device, figure) and getattr(device, figure) * 1.3})
    m, k, n = 64 * m, 64 * (k // 64 + 1), 64 * (n // 64 + 1)
    assert matmul_s(better, "fp16", m, k, n) <= matmul_s(device, "fp16", m, k, n)
    shape = HEADS | {"queries": k, "keys": k, "causal": True}
    assert attention_s(better, "fp16", **shape) <= attention_s(device, "fp16", **shape)


def test_every_gpu_with_tensor_cores_reaches_a_usual_share_of_its_peak():
    for device in catalogue().values():
        if device.fp16_flops:
            share = 2 * 8192**3 / matmul_s(device, "fp16", 8192, 8192, 8192) / device.fp16_flops
            assert 0.35 < share < (0.93 if tensor_share(device) == 1 else 1), device.name


def test_a_card_that_is_sold_with_slowed_tensor_cores_nearly_reaches_their_peak():
    for name in ("rtx-3090", "rtx-4090", "rtx-5090", "h20"):
        device = load_device(name)
        assert 2 * 8192**3 / matmul_s(device, "fp16", 8192, 8192, 8192) > 0.9 * device.fp16_flops, name
    assert tensor_share(load_device("rtx-4090")) == pytest.approx(0.5, abs=0.01)
    assert tensor_share(load_device("l40s")) == tensor_share(H100) == 1


def test_a_wave_that_is_barely_begun_costs_more_than_its_flops():
    full, over = (matmul_s(A100, "fp16", 128 * rows, 8192, 256 * 9) for rows in (12, 13))  # 108 SMs: 108 and 117 tiles
    assert over / full > 1.1 * 13 / 12


def test_an_odd_vocabulary_and_a_lower_power_limit_are_slower():
    assert matmul_s(A100, "fp16", 8192, 768, 50257) > 1.5 * matmul_s(A100, "fp16", 8192, 768, 50304)
    assert matmul_s(load_device("h100-500w"), "bf16", 4096, 4096, 4096) > 1.05 * matmul_s(
        H100, "bf16", 4096, 4096, 4096
    )


def test_fp8_pays_only_in_large_products_and_only_where_the_gpu_has_it():
    def gain(device, size):
        return matmul_s(device, "bf16", size, size, size) / matmul_s(device, "fp8", size, size, size)

    assert gain(H100, 512) < 1 < gain(H100, 8192) < 2
    assert gain(A100, 8192) == 1


def test_a_causal_mask_saves_nearly_half_and_little_when_keys_come_before_the_queries():
    def saving(queries, keys):
        masked, full = (attention_s(H100, "bf16", **HEADS, queries=queries, keys=keys, causal=c) for c in (True, False))
        return masked / full

    assert saving(32768, 32768) == pytest.approx(1 / 2, abs=0.03)
    assert saving(8192, 32768) == pytest.approx(7 / 8, abs=0.03)


@pytest.mark.parametrize("shape", [None, Product(8192, 4096, 4096)])
def test_a_fitted_factor_is_a_ratio_to_the_price_of_like_kernels_only(shape):
    slow = replace(A100, factors=(("fp16", "matmul", 1.5),))
    op = Op("product", "forward", "matmul", 0, flops=2 * 8192 * 4096**2, bytes=10 * 4096**2, shape=shape)
    ratios = [Pricer(slow, kind).seconds(op) / Pricer(A100, kind).seconds(op) for kind in ("fp16", "bf16", "tf32")]
    assert ratios == pytest.approx([1.5, 1.5, 1], rel=0.01)


def test_a_stored_product_factor_still_gives_its_products_time(tmp_path):
    (tmp_path / "old.yaml").write_text("version: 1\nextends: a100\nfactors: {fp16: {matmul: 2}}\nproduct_factor: 1.5\n")
    op = Op("product", "forward", "matmul", 0, shape=Product(8192, 4096, 4096))
    seconds = Pricer(load_device("old.yaml", tmp_path), "fp16").seconds(op)
    assert seconds == pytest.approx(1.5 * matmul_s(A100, "fp16", 8192, 4096, 4096))


def test_the_shipped_coefficients_are_the_fit_and_match_the_measured_kernels(data):
    products, attention = benchmark.read("matmul", data), benchmark.read("attention", data)
    fitted = benchmark.coefficients(benchmark.fit_both(products, attention), products)["families"]
    for family, shipped in json.loads(COEFFICIENTS.read_text())["families"].items():
        for kernel in ("matmul", "attention"):
            assert shipped[kernel] == pytest.approx(fitted[family][kernel], rel=0.05)
    trained = products[products.m >= 512].itertuples()
    assert (
        median(abs(matmul_s(load_device(r.gpu), r.precision, r.m, r.k, r.n) * 1e3 / r.ms - 1) for r in trained) < 0.06
    )

    def error(r):
        shape = {"batch": r.batch, "queries": r.sequence, "keys": r.sequence, "heads": r.heads, "kv_heads": r.kv_heads}
        seconds = attention_s(
            load_device(r.gpu), "bf16", **shape, head_dim=r.head_dim, value_dim=r.head_dim, causal=True
        )
        return abs(seconds * 1e3 / r.ms - 1)

    assert median(map(error, attention.itertuples())) < 0.10
