"""The Fisher kernels, against a loop over single samples in float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import are_guards_intact, copy_with_guards
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tmn_ref.kernels import cpu_fisher
from tmn_ref.kernels import fisher as kernels
from tmn_ref.kernels.fisher import ConvParams, channel_fisher, conv_fisher

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def make_pair_strategy(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


def permute_storage(tensor, layout):
    """The same values, stored with the axes in another order."""
    back = [layout.index(axis) for axis in range(tensor.dim())]
    return tensor.permute(*layout).contiguous().permute(*back)


def check_conv(backend, device, n, ins, outs, size, kernel, conv, dtype, layout):
    torch.manual_seed(0)
    groups = conv.groups
    x = torch.randn(n, ins * groups, *size, device=device).to(dtype)
    weight = torch.zeros(outs * groups, ins, *kernel, device=device).double().requires_grad_()
    grad_output = torch.randn_like(F.conv2d(x.double(), weight, None, *conv)).to(dtype)
    expected = torch.full_like(weight, 2.0)  # it must add to what is there
    for sample, d in zip(x.double(), grad_output.double(), strict=True):
        expected += torch.autograd.grad(F.conv2d(sample, weight, None, *conv), weight, d)[0] ** 2
    fisher = copy_with_guards(torch.full_like(weight, 2.0, dtype=torch.float32))
    conv_fisher(
        fisher, permute_storage(x, layout), permute_storage(grad_output, layout), conv, backend
    )
    torch.testing.assert_close(fisher, expected.float(), rtol=1e-4, atol=1e-4)
    assert are_guards_intact(fisher)


@settings(max_examples=60)
@given(
    st.integers(0, 4),
    st.integers(1, 5),
    st.integers(1, 5),
    make_pair_strategy(1, 9),
    make_pair_strategy(1, 4),
    st.builds(
        ConvParams,
        make_pair_strategy(1, 3),
        make_pair_strategy(0, 3),
        make_pair_strategy(1, 3),
        st.integers(1, 3),
    ),
    DTYPES,
    st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)]),
)
def test_conv_kernel(backend, device, n, ins, outs, size, kernel, conv, dtype, layout):
    for s, k, p, d in zip(size, kernel, conv.padding, conv.dilation, strict=True):
        assume(s + 2 * p > d * (k - 1))
    check_conv(backend, device, n, ins, outs, size, kernel, conv, dtype, layout)


@pytest.mark.parametrize("cache", [2**10, 2**14, 2**16])
def test_conv_kernel_across_tiles_and_batch_splits(backend, device, monkeypatch, cache):
    monkeypatch.setattr(
        kernels, "MIN_PROGRAM_COUNT", 16
    )  # several samples a program, and a ragged last
    monkeypatch.setattr(kernels, "MAX_CHUNK_NUMEL", cache)
    conv = ConvParams(padding=(1, 1), groups=2)
    check_conv(backend, device, 5, 13, 117, (5, 4), (3, 3), conv, torch.float32, (0, 2, 3, 1))


@given(
    st.integers(0, 5),
    st.sampled_from([1, 3, 32, 45]),
    st.sampled_from([0, 1, 7, 64, 75]),
    st.booleans(),
    DTYPES,
    st.permutations(range(3)),
    st.sampled_from([2, 1024]),
)
def test_channel_kernel(backend, device, n, channels, positions, bias, dtype, layout, programs):
    torch.manual_seed(0)
    x, grad_output = torch.randn(2, n, channels, positions, device=device).to(dtype)
    expected = 1 + (grad_output.double() * (1 if bias else x.double())).sum(2).square().sum(0)
    fisher = copy_with_guards(torch.ones(channels, device=device))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "MIN_PROGRAM_COUNT", programs)
        channel_fisher(fisher, None if bias else x, permute_storage(grad_output, layout), backend)
    torch.testing.assert_close(fisher, expected.float(), rtol=1e-4, atol=1e-4)
    assert are_guards_intact(fisher)


@pytest.mark.parametrize(("ins", "outs"), [(128, 70), (3, 64)])
def test_the_cpu_kernel_across_tiles_blocks_and_threads(two_threads, monkeypatch, ins, outs):
    monkeypatch.setattr("tmn_ref.kernels.cpu_fisher.MIN_PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr("tmn_ref.kernels.cpu_fisher.MAX_CACHED_POSITIONS", 40)
    conv = ConvParams(padding=(1, 1))
    check_conv("numba", "cpu", 5, ins, outs, (5, 4), (3, 3), conv, torch.float32, (0, 1, 2, 3))


@given(st.integers(1, 7), st.integers(1, 7), st.sampled_from([1, 2**13, 2**18]))
def test_any_number_of_threads_covers_each_sample_and_weight_once(threads, n, spare):
    def apply_sequentially(kernel, _, maximum, *arguments):
        for thread in range(maximum):
            kernel(thread, maximum, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.setattr(cpu_fisher, "run_on_threads", apply_sequentially)
        patch.setattr(cpu_fisher, "MIN_PRODUCTS_PER_THREAD", 1)
        patch.setattr(cpu_fisher, "MAX_REPLICATED_SUMS", spare)
        check_conv(
            "numba", "cpu", n, 3, 70, (5, 4), (3, 3), ConvParams(), torch.float32, (0, 2, 3, 1)
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("in_channels", "out_channels", "kernel", "conv"),
    [
        (136, 144, (1, 1), ConvParams()),
        (136, 144, (1, 1), ConvParams(stride=(2, 2))),
        (16, 136, (3, 3), ConvParams(padding=(1, 1))),
        (8, 40, (3, 2), ConvParams(padding=(1, 0), groups=2)),
        (1, 1, (7, 7), ConvParams(padding=(3, 3), groups=40)),
        (1, 1, (2, 3), ConvParams((2, 1), (0, 1), (1, 2), groups=35)),
    ],
)
def test_large_tiles_vector_loads_and_depthwise_layers(
    backend, device, monkeypatch, in_channels, out_channels, kernel, conv, dtype
):
    monkeypatch.setattr(kernels, "MIN_PROGRAM_COUNT", 4)
    monkeypatch.setattr(cpu_fisher, "MIN_BLAS_PRODUCTS", 1)
    monkeypatch.setattr(cpu_fisher, "MAX_BLOCK_NUMEL", 5000)
    check_conv(
        backend, device, 3, in_channels, out_channels, (9, 8), kernel, conv, dtype, (0, 1, 2, 3)
    )


@pytest.mark.parametrize(
    ("padding", "input_device", "size", "message"),
    [
        ((0, -1), "cpu", 3, "padding must be non-negative"),
        ((0, 0), "meta", 3, "must be on fisher's device cpu, got meta"),
        ((0, 0), "cpu", 4, "do not fit"),
    ],
)
def test_inputs_that_would_lead_out_of_bounds_raise(padding, input_device, size, message):
    fisher, x = torch.zeros(1, 1, 1, 1), torch.ones(1, 1, 3, 3, device=input_device)
    with pytest.raises(ValueError, match=message):
        conv_fisher(fisher, x, torch.ones(1, 1, size, size), ConvParams(padding=padding))


def test_a_sample_past_32_bit_offsets_is_rejected(monkeypatch):
    monkeypatch.setattr(kernels, "resolve_backend", lambda *_: "triton")
    huge = torch.empty(1, 2**16, 2**15 + 1, device="meta")
    with pytest.raises(ValueError, match="2³¹"):
        channel_fisher(torch.empty(2**16, device="meta"), None, huge)
