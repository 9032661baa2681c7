"""The code that Triton compiles for an MI355X, run in an emulator against the oracle."""

from dataclasses import replace

import pytest

from harness.problems import product, random_product
from jax_fp4_kernels.core.problem import Epilogue, Operand, Quantization
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.triton import DECODE, GEMM, tiles

TARGET = TARGETS["gfx950"]
FP8 = Operand("fp8", global_scale="row")


def check(run, kernel, p, config, group_sizes=None):
    inputs, assert_right = random_product(p, group_sizes)
    assert_right(run(kernel, p, "gfx950", inputs, config))


@pytest.mark.parametrize(
    "a,b,block_m,k,split_k,grouped",
    [
        ("quantize", "mxfp4", 16, 1024, 2, False),
        ("quantize", "mxfp4", 64, 800, 1, True),
        ("mxfp4", "mxfp4", 128, 1024, 1, False),
        ("mxfp4", "mxfp4", 256, 288, 1, False),
        (FP8, "mxfp4", 16, 800, 1, True),
        (FP8, "mxfp4", 128, 512, 1, False),
        ("bfloat16", "mxfp4", 64, 416, 1, True),
        ("bfloat16", "nvfp4", 128, 256, 1, False),
    ],
)
def test_the_gemm(run_on_gfx950, a, b, block_m, k, split_k, grouped):
    weights = Operand(b, "aiter", True) if b == "mxfp4" else Operand(b, "plain", True, "matrix")
    options = {"epilogue": Epilogue("float32"), "grouped": grouped}
    if a == "quantize":
        a, options["quantize_a"] = "bfloat16", Quantization("mxfp4", "even")
    p = product(block_m + 5, 136, k, a, weights, "bfloat16", 1 + 2 * grouped, **options)
    (tile,) = (c for c in tiles.all_tiles(p, TARGET) if c.block_m == block_m)
    check(run_on_gfx950, GEMM, p, replace(tile, split_k=split_k, resident=1), [3, 0, block_m])


@pytest.mark.parametrize("b", [Operand("mxfp4", "aiter"), Operand("nvfp4")], ids=["mxfp4", "nvfp4"])
def test_the_kernel_for_few_rows(run_on_gfx950, b):
    p = product(3, 40, 1120, "bfloat16", b)
    check(run_on_gfx950, DECODE, p, DECODE.configs(p, TARGET)[0])
