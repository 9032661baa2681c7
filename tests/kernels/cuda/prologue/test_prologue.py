"""The prologue kernel's rotation and quantisers, through the products that it feeds.

The activations, scales and rotations are small integers, so that their product is exact and the
oracle quantises the very values that the kernel does.
"""

import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest

import oracle
from jax_fp4._backend.verify import Sample
from jax_fp4_kernels import select
from jax_fp4_kernels.core.expression import Expression, Input, Node
from jax_fp4_kernels.core.problem import Matmul, Operand, Quantization
from jax_fp4_kernels.cuda.gemm_sm90.config import Config as Wgmma
from jax_fp4_kernels.cuda.small_m.plan import Config as SmallM

BF16 = ml_dtypes.bfloat16
KERNELS = {
    "plain": ("hopper_decode", SmallM(8, 32, 4)),
    "permuted": ("hopper_gemm", Wgmma("permuted", 16, 64, 256, 64, 4, 1)),
    "fp8": ("hopper_gemm", Wgmma("fp8", 16, 64, 256, 256, 4, 1)),
}


@pytest.mark.parametrize(
    "kernel, quantization, size, m, k",
    [
        ("plain", None, 32, 1, 288),
        ("permuted", None, 0, 7, 352),
        ("fp8", Quantization("fp8"), 0, 91, 352),
        ("permuted", Quantization("mxfp4", "even"), 32, 1, 3104),
        ("permuted", Quantization("nvfp4", "nearest"), 16, 1, 3104),
        ("plain", Quantization("nvfp4", "nearest"), 16, 1, 4096),
        ("plain", None, 32, 5, 12320),
        ("plain", None, 4, 7, 2440),
        ("permuted", None, 16, 3, 352),
        ("fp8", Quantization("fp8"), 32, 7, 2144),
        ("fp8", Quantization("mxfp4", "floor"), 32, 3, 352),
        ("fp8", Quantization("mxfp4", "rceil"), 32, 37, 1056),
        ("permuted", Quantization("nvfp4", "nearest"), 16, 11, 12320),
        ("fp8", Quantization("mxfp4", "even"), 16, 1, 3104),
        ("plain", Quantization("mxfp4", "rceil"), 0, 7, 3104),
        ("plain", Quantization("mxfp4", "mse"), 32, 3, 352),
        ("plain", Quantization("nvfp4", "nearest"), 16, 7, 3104),
        ("permuted", Quantization("nvfp4", "nearest", "tensor"), 8, 3, 352),
        ("plain", Quantization("nvfp4", "nearest"), 8, 2, 328),
    ],
)
def test_scaled_rotated_and_quantised(run_plan, kernel, quantization, size, m, k):
    sm_count = 132 if m < 10 else 2  # With few SMs, these rows count as many.
    rng = np.random.default_rng(0)
    x = rng.integers(-40, 41, (m, k)) * 2.0 ** rng.integers(-20, 20, (m, 1))
    scale, matrix = rng.integers(1, 7, k), rng.integers(-200, 201, (size, size))
    # Both operands have more bits than bfloat16, and fit in TF32.
    scale[::2] *= 5
    matrix[1::2] *= 3
    nodes = Node("input"), Node("input", number=1), Node("mul", (0, 1))
    described = Input("matrix", "bfloat16"), Input("column", "float32")
    p = Matmul(
        *(1, m, 24, k, Operand("bfloat16"), Operand("mxfp4"), "float32"),
        quantize_a=quantization,
        prologue=Expression(nodes, described, rotation=size),
    )
    a = (x * scale).reshape(-1, size) @ matrix if size else x * scale
    a, global_scale = a.reshape(m, k).astype(BF16), np.float32(1e4)
    if m > 2:
        x[2, 5] = a[2] = np.nan
    if quantization is not None:
        given = global_scale if quantization.global_scale else "row"
        given = given if quantization.format == "nvfp4" else None
        a = oracle.quantized(a, quantization.format, quantization.rule, given)

    data, scales, _ = oracle.random_parts(1, (24, k), "mxfp4", None)
    inputs = {"prologue0": x, "prologue1": scale, "prologue2": matrix, "a_global": global_scale}
    name, config = KERNELS[kernel]
    (chosen,) = (each for each in select.KERNELS if each.name == name)
    outputs = run_plan(
        lambda target: chosen.plan(p, dataclasses.replace(target, sm_count=sm_count), config),
        p,
        inputs | {"b": data, "b_scales": scales},
    )
    b = oracle.decode(data, scales, "mxfp4", k=k)
    oracle.assert_product(
        outputs["out"][0], a.astype(np.float64), b.T, 1e-3 if kernel == "fp8" else 1e-5
    )


def test_the_first_use_check_accepts_a_rotation_in_tf32(run_plan):
    """Against an exact rotation, one of these rows gets another global scale and other codes."""
    nodes = Node("input"), Node("input", number=1), Node("mul", (0, 0)), Node("sum", (2,))
    nodes += Node("rsqrt", (3,)), Node("mul", (0, 1)), Node("mul", (5, 4))
    inputs = Input("matrix", "bfloat16"), Input("column", "float32")
    p = Matmul(
        *(1, 150, 512, 1024, Operand("bfloat16"), Operand("nvfp4", "blocked", False, "matrix")),
        "bfloat16",
        quantize_a=Quantization("nvfp4", "nearest"),
        prologue=Expression(nodes, inputs, rotation=32),
    )
    (kernel,) = (each for each in select.KERNELS if each.name == "hopper_decode")
    sample, config = Sample(p), SmallM(16, 32, 4)
    outputs = run_plan(
        lambda target: kernel.plan(p, target, config), p, jax.device_get(sample.inputs)
    )
    assert sample.mismatch(outputs, "hopper") is None
    assert "wrong result" in sample.mismatch({"out": outputs["out"][:, ::-1]}, "hopper")
