"""The Triton products against the oracle, in Triton's interpreter and on an attached GPU."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import oracle
from harness.problems import product, random_product
from jax_fp4_kernels.core.problem import Epilogue, Operand, Quantization
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.triton import DECODE, GEMM, tiles

BF16 = ml_dtypes.bfloat16
DECODERS = ["sm_80", "sm_100", "gfx942", "gfx950"]  # One for each way of widening the weights.
each_format = pytest.mark.parametrize("format", oracle.FORMATS)
each_kernel = pytest.mark.parametrize("kernel", [GEMM, DECODE], ids=lambda kernel: kernel.name)


def check_product(run, target, p, group_sizes=None):
    inputs, check = random_product(p, group_sizes)
    check(run(GEMM, p, target, inputs))


@each_format
@pytest.mark.parametrize("target", DECODERS)
@pytest.mark.parametrize("m,n,k", [(1, 64, 256), (17, 70, 299), (130, 136, 144)])
def test_bfloat16_activations(run, target, format, m, n, k):
    check_product(run, target, product(m, n, k, "bfloat16", format))


@pytest.mark.parametrize(
    "a", ["float16", "float32", Operand("fp8", global_scale="row"), "mxfp4", "nvfp4"], ids=str
)
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_other_activations(run, target, a):
    a = replace(Operand(a) if isinstance(a, str) else a, batched=True)
    check_product(run, target, product(5, 70, 299, a, "mxfp4", batch=2))


@pytest.mark.parametrize("grouped", [False, True], ids=["batched", "grouped"])
@pytest.mark.parametrize(
    "target,a,b,k,block_m",
    [
        *(("sm_100", "nvfp4", "nvfp4", 512, block_m) for block_m in (32, 128, 256)),
        *(("sm_100", "mxfp4", "mxfp4", 1024, block_m) for block_m in (32, 256)),
        *(("sm_100", "bfloat16", "mxfp4", 288, block_m) for block_m in (32, 128)),
        *(("gfx950", "mxfp4", "mxfp4", k, block_m) for k, block_m in [(512, 16), (288, 128)]),
    ],
)
def test_each_tile_with_programs_that_take_several(run, target, a, b, k, block_m, grouped):
    layout = "aiter" if target == "gfx950" else "blocked"
    a, b = Operand(a, batched=not grouped), Operand(b, layout, batched=True)
    p = product(block_m + 5, 136, k, a, b, batch=3, grouped=grouped)
    (config,) = (c for c in tiles.all_tiles(p, TARGETS[target]) if c.block_m == block_m)
    inputs, check = random_product(p, [3, 0, block_m + 2])
    check(
        run(
            GEMM,
            p,
            target,
            inputs,
            replace(config, stages=2, split_k=1 if grouped or block_m > 16 else 2),
        )
    )


@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
@pytest.mark.parametrize(
    "target,format,rule",
    [("sm_100", "nvfp4", "nearest"), ("sm_120", "mxfp4", "rceil"), ("gfx942", "fp8", None)],
)
def test_activations_are_quantized_in_the_plan(run, target, format, rule, grouped):
    b = Operand("mxfp4" if format == "fp8" else format, "blocked", batched=True)
    options = {"quantize_a": Quantization(format, rule), "grouped": grouped}
    p = product(140, 72, 160, "bfloat16", b, batch=2, **options)
    check_product(run, target, p, [130, 7])


@pytest.mark.parametrize("target,k", [("sm_100", 384), ("gfx950", 528)])
def test_fp8_activations_meet_mxfp4_natively(run, target, k):
    check_product(run, target, product(21, 70, k, Operand("fp8", global_scale="row"), "mxfp4"))


@pytest.mark.parametrize("splits", [1, 2])
@each_kernel
def test_two_tiny_global_scales_are_applied_in_turn(run, kernel, splits):
    operand = Operand("nvfp4", global_scale="tensor")
    p = product(2, 8, 2048, operand, operand)
    inputs = {b.name: np.full(b.shape, 0x77, b.dtype) for b in p.inputs}  # 6 times 240
    inputs["a_global"][:] = inputs["b_global"][:] = 2.0**-76
    config = replace(kernel.configs(p, TARGETS["sm_80"])[0], split_k=splits)
    got = run(kernel, p, "sm_80", inputs, config)["out"]
    np.testing.assert_array_equal(got, np.float32(2048 * 1440**2 * 2.0**-152))


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "sm_120", "gfx950"])
@pytest.mark.parametrize(
    "format,layout",
    [("mxfp4", "plain"), ("mxfp4", "blocked"), ("mxfp4", "aiter"), ("nvfp4", "blocked")],
)
def test_layouts_are_read_in_place_without_their_padding(run, target, format, layout):
    operand = Operand(format, layout, batched=True)
    check_product(run, target, product(35, 150, 275, operand, operand, batch=2))


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    "a,b,out,bias",
    [
        ((True, "row"), (True, "matrix"), "bfloat16", "float32"),
        ((False, "tensor"), (True, "row"), "float16", "bfloat16"),
        ((True, "matrix"), (False, "row"), "float32", "float16"),
    ],
)
def test_batches_global_scales_and_bias(run, a, b, out, bias, splits):
    a, b = Operand("nvfp4", "plain", *a), Operand("nvfp4", "plain", *b)
    p = product(3, 72, 1280, a, b, out, batch=2, epilogue=Epilogue(bias))
    inputs, check = random_product(p)
    config = replace(GEMM.configs(p, TARGETS["sm_80"])[0], split_k=splits)
    check(run(GEMM, p, "sm_80", inputs, config))


def test_every_tile_is_visited_when_the_last_band_is_short(run):
    p = product(16 * 9 + 1, 136, 256, "bfloat16", "mxfp4")
    inputs, check = random_product(p)
    short = tiles.all_tiles(p, TARGETS["sm_80"])[0]
    check(run(GEMM, p, "sm_80", inputs, short))


@pytest.mark.parametrize("m,rule", [(3, "even"), (3, "floor"), (40, "even"), (40, "rceil")])
def test_gfx950_quantizes_activations(run, m, rule):
    b = Operand("mxfp4", "aiter")
    p = product(m, 72, 1100, "bfloat16", b, quantize_a=Quantization("mxfp4", rule))
    check_product(run, "gfx950", p)


@pytest.mark.parametrize(
    "sizes",
    [[5, 0, 17, 18], [0, 0, 0, 0], [1, 1, 1, 1], [-3, 7, 2**31 - 1, 2**31 - 1], [0, 0, 0, 40]],
    ids=str,
)
@pytest.mark.parametrize("target,a", [("gfx942", "bfloat16"), ("sm_120", "nvfp4")])
def test_groups(run, target, a, sizes):
    a = Operand(a, global_scale="row" if a == "nvfp4" else None)
    b = Operand("nvfp4", batched=True, global_scale="matrix")
    p = product(40, 72, 96, a, b, batch=4, epilogue=Epilogue("float32"), grouped=True)
    check_product(run, target, p, sizes)


def multiply(run, kernel, target, x, code, scales, format, out="float32", bias=None, config=None):
    """`x @ w.T`, where `w` holds one code throughout."""
    scales = np.array(scales, np.uint8)[None]
    (m, k), n = x.shape, scales.shape[1]
    inputs = {"a": x[None], "b": np.full((1, n, k // 2), 17 * code, np.uint8), "b_scales": scales}
    if bias is not None:
        inputs["bias"] = np.full((1, n), bias, np.float32)
    p = product(
        m, n, k, x.dtype.name, format, out, epilogue=Epilogue(None if bias is None else "float32")
    )
    return run(kernel, p, target, inputs, config)["out"][0].astype(np.float64)


@pytest.mark.parametrize(
    "kernel,target",
    [(GEMM, name) for name in DECODERS]
    + [(DECODE, n) for n in ("sm_75", "sm_80", "gfx942", "gfx950")],
    ids=lambda x: getattr(x, "name", x),
)
@pytest.mark.parametrize("code", [1, 15])
@pytest.mark.parametrize("format,bytes", [("mxfp4", [*range(2, 245), 255]), ("nvfp4", range(256))])
def test_every_scale_is_exact(run, kernel, target, format, bytes, code):
    block, scales = oracle.BLOCK[format], np.array(bytes)[:, None]
    got = multiply(
        run, kernel, target, np.ones((1, 32), BF16), code, scales.repeat(32 // block, 1), format
    )
    want = 32 * {1: 0.5, 15: -6}[code] * oracle.scale_values(scales.T, format)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "dtype,values",
    [
        (np.float16, [1 + 2.0**-10, 2.0**-24, 65504, np.inf, np.nan]),
        (np.float32, [1 + 2.0**-15, 2.0**-60, -(2.0**60), -np.inf, np.nan]),
    ],
)
@each_kernel
def test_wide_activations_keep_their_bits_and_range(run, kernel, dtype, values):
    x = np.repeat(np.array(values, dtype)[:, None], 32, axis=1)
    got = multiply(run, kernel, "sm_80", x, 2, [[127 - 30], [127 + 20]], "mxfp4")
    np.testing.assert_array_equal(got, np.outer(values, [2.0**-25, 2.0**25]))


def test_split_sums_and_the_bias_are_rounded_once(run):
    x = np.ones((1, 2048), BF16)
    x[0, 0], x[0, 1152:] = 2, -1  # bfloat16 holds neither the sum, 257, nor its parts.
    scales, config = np.full((8, 64), 127), tiles.Config(16, 64, 256, 4, 3, split_k=4)
    got = multiply(run, GEMM, "sm_80", x, 2, scales, "mxfp4", "bfloat16", 514, config)
    np.testing.assert_array_equal(got, np.full((1, 8), 772))
