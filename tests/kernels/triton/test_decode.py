"""The few-row kernel against the oracle, in Triton's interpreter and on an attached GPU."""

from dataclasses import replace

import numpy as np
import pytest

import oracle
from harness.problems import product, random_product
from jax_fp4_kernels import select
from jax_fp4_kernels.core.problem import Epilogue, Operand
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.triton import DECODE, decode

# One target for each decoder, and for each way of sharing a row among lanes.
EACH_KIND = ["sm_75", "sm_80", "gfx942", "gfx950", "gfx1100", "gfx1201"]


def check_product(run, target, p, config=None, group_sizes=None):
    inputs, check = random_product(p, group_sizes)
    check(run(DECODE, p, target, inputs, config))


@pytest.mark.parametrize("format", oracle.FORMATS)
@pytest.mark.parametrize("target", EACH_KIND)
def test_every_decoder_with_a_partial_tile_and_step(run, target, format):
    check_product(run, target, product(3, 22, 1120, "bfloat16", format))


@pytest.mark.parametrize("index", range(len(decode._TILES)))
def test_every_tile(run, index):
    tile = decode._TILES[index]
    p = product(tile.block_m + 1, tile.block_n + 3, tile.block_k + 32, "bfloat16", "nvfp4")
    check_product(run, "sm_80", p, tile)


@pytest.mark.parametrize(
    "a", ["bfloat16", "float16", "float32", Operand("fp8", global_scale="row"), "nvfp4"], ids=str
)
def test_other_activations_and_a_ragged_k(run, a):
    check_product(run, "gfx942", product(5, 20, 299, a, "mxfp4"))


@pytest.mark.parametrize(
    "format,layout", [("mxfp4", "blocked"), ("mxfp4", "aiter"), ("nvfp4", "blocked")]
)
@pytest.mark.parametrize("target", ["sm_80", "gfx1201"])
def test_layouts_are_read_in_place_without_their_padding(run, target, format, layout):
    p = product(2, 150, 608, "bfloat16", Operand(format, layout, batched=True), batch=2)
    check_product(run, target, p, decode.tiles(p, TARGETS[target])[-1])


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("a_batched,b_batched", [(True, True), (False, True), (True, False)])
def test_batches_global_scales_and_bias(run, a_batched, b_batched, splits):
    a, b = Operand("float16", batched=a_batched), Operand("nvfp4", "plain", b_batched, "row")
    p = product(3, 24, 1280, a, b, "float16", batch=2, epilogue=Epilogue("bfloat16"))
    check_product(run, "sm_80", p, replace(DECODE.configs(p, TARGETS["sm_80"])[0], split_k=splits))


@pytest.mark.parametrize(
    "sizes", [[5, 0, 17, 2], [0, 0, 0, 0], [1, 1, 1, 1], [-3, 7, 2**31 - 1, 2**31 - 1]], ids=str
)
@pytest.mark.parametrize(
    "b", [("nvfp4", "plain", True, "matrix"), ("mxfp4", "aiter", True)], ids=str
)
def test_groups(run, b, sizes):
    p = product(24, 24, 96, "bfloat16", Operand(*b), batch=4, grouped=True)
    check_product(run, "gfx950", replace(p, epilogue=Epilogue("float32")), group_sizes=sizes)


@pytest.mark.parametrize("target", EACH_KIND[:4])
def test_a_nan_reaches_only_the_results_that_depend_on_it(run, target):
    p = product(3, 20, 96, "bfloat16", "mxfp4")
    inputs, _ = random_product(p)
    inputs["a"][0, 1, 0], inputs["b_scales"][0, 7, 0] = np.nan, 255
    rows, columns = np.indices((3, 20))
    got = run(DECODE, p, target, inputs)["out"][0]
    np.testing.assert_array_equal(np.isnan(got), (rows == 1) | (columns == 7))


@pytest.mark.parametrize("name", ["sm_75", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_it_serves_few_rows_where_no_cuda_kernel_does(name):
    def chosen(p):
        return select.rank([p], TARGETS[name])[0].kernel.name

    for m in 1, 2, 16:
        assert chosen(product(m, 8192, 8192, "bfloat16", "nvfp4", "bfloat16")) == "triton_decode"
        experts = Operand("mxfp4", batched=True)
        p = product(4 * m, 2880, 2880, "bfloat16", experts, batch=32, grouped=True)
        assert chosen(p) == "triton_decode"
    assert chosen(product(4096, 8192, 8192, "float16", "nvfp4", "float16")) == "blas_gemm"


def test_rows_that_end_within_a_chunk_go_to_the_gemm():
    p = product(1, 8192, 8208, "bfloat16", "nvfp4")
    assert [c.kernel.name for c in select.rank([p], TARGETS["gfx942"])] == ["triton_gemm"]
    assert "multiple of 32" in DECODE.why_not(p, TARGETS["gfx942"])
