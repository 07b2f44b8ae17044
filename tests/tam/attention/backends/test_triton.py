"""Backend triton, with FlexAttention uncompiled. tests/test_gpu.py runs its compiled kernels."""

import sys
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reference import Case, attend, cases, geared_cases, read_in_pieces
from tam import TamError, ToroidalAttention, TorusConfig, toroidal_attention
from tam.attention.backends import first_use, triton

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
TRITON = TorusConfig(backend="triton", period=16, collar=4)


@pytest.fixture
def unchecked(triton_on_cpu):
    first_use.passed.add(("triton", torch.device("cpu"), torch.float32))


def with_few_laps(case):
    """Each lap is traced anew, which takes a while."""
    period = max(case.config.period, case.config.collar + case.n_k // 3 + 1)
    return replace(case, config=replace(case.config, period=period))


@settings(max_examples=25)
@given(case=(cases() | geared_cases()).map(with_few_laps))
def test_outputs_and_gradients_equal_the_definition(unchecked, case):
    assert case.errors("triton", torch.float32).max() < 2e-5


@settings(max_examples=4)
@given(
    case=geared_cases(masks=(None, "left")).map(with_few_laps),
    extra=st.sampled_from(["gate", "calibrated"]),
)
def test_a_cache_a_gate_and_a_calibration_act_as_in_chunked(unchecked, case, extra):
    torch.testing.assert_close(*read_in_pieces(case, "triton", torch.float32, extra=extra))


def test_the_twist_and_a_soft_cap_are_as_in_chunked(unchecked):
    torus, (q, k, v) = ToroidalAttention(32, 4, TRITON).torus, 3 * torch.randn(3, 2, 4, 30, 8)
    options = {"inv_freq": torch.rand(3), "cap": 2.0}
    got = attend(torus, q, k, v, **options)
    torus.config = replace(torus.config, backend="chunked")
    torch.testing.assert_close(got, attend(torus, q, k, v, **options))


def test_the_kernel_and_its_block_mask_trace_to_one_graph_each(unchecked, monkeypatch):
    traced = cache(partial(torch.compile, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr(triton, "_for", lambda function, _: traced(function))
    config = replace(TRITON, depth=2, period=40, gear=2)
    for length in (50, 63):  # the second has dynamic shapes
        case = Case(config, n_q=length, n_k=length, planes=3, mask="left")
        assert case.errors("triton", torch.float32).max() < 2e-5


def test_the_block_mask_skips_the_keys_that_a_window_hides(unchecked, monkeypatch):
    masks, real = [], triton.flex_attention
    monkeypatch.setattr(
        triton, "flex_attention", lambda *args, **kw: masks.append(args[4]) or real(*args, **kw)
    )
    config = replace(TRITON, depth=2, wrap=False, window_size=20)
    toroidal_attention(*torch.randn(3, 1, 2, 1024, 8), config)
    assert [mask.sparsity() > 70 for mask in masks] == [True]


def test_a_kernel_that_ignores_the_penalty_fails_the_self_check(triton_on_cpu, monkeypatch):
    real = triton.flex_attention
    monkeypatch.setattr(
        triton, "flex_attention", lambda q, k, v, _, *args, **kw: real(q, k, v, None, *args, **kw)
    )
    *inputs, _, _ = Case(TRITON).tensors(torch.float32)
    with pytest.raises(RuntimeError, match="differs from 'chunked'"):
        toroidal_attention(*inputs, TRITON)


def test_everything_missing_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(TamError, match=r"CUDA device.*float64.*the triton package"):
        toroidal_attention(*torch.randn(3, 1, 4, 8, 8).double(), TRITON)
