"""The launches that copy an expert layer's tokens to their sorted rows, through a whole layer.

The weights only select columns, so the results are the tokens themselves, exactly.
"""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import oracle
from jax_fp4_kernels import select
from jax_fp4_kernels.core.problem import Matmul, Mlp, Operand, Quantization, Routing
from jax_fp4_kernels.cuda.gemm_sm90.config import Config
from jax_fp4_kernels.cuda.moe import layer

CHOICES, K, N = 3, 352, 32


def selecting(columns, k):
    """MXFP4 weights in which stored row `i` of expert `e` has a one at `columns[e, i]`."""
    codes = 2 * (columns[..., None] == np.arange(k)).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, np.full((*columns.shape, k // 32), 127)


@pytest.mark.parametrize(
    "mainloop, format, tokens, experts, first_launches",
    [
        ("permuted", None, 3, 40, ["cuda_dispatch"]),
        ("ordered", None, 90, 5, ["cuda_dispatch"]),
        ("permuted", None, 171, 5, ["cuda_route", "cuda_dispatch"]),
        ("fp8", "fp8", 2, 5, ["cuda_route", "cuda_prologue"]),
        ("fp8", "fp8", 37, 5, ["cuda_route", "cuda_prologue"]),
        ("fp8", "mxfp4", 7, 5, ["cuda_route", "cuda_prologue"]),
        ("permuted", "mxfp4", 7, 5, ["cuda_route", "cuda_prologue"]),
    ],
)
def test_each_choice_gets_its_token(run_plan, mainloop, format, tokens, experts, first_launches):
    rng = np.random.default_rng(0)
    x = rng.integers(-100, 100, (tokens, K)).astype(ml_dtypes.bfloat16)
    x[:, 0] = 448  # An FP8 row then has the scale 1.
    ids = rng.integers(-1, experts + 1, (tokens, CHOICES))
    ids[1] = 2**31 - 1, -(2**31), experts
    weights, columns = rng.integers(1, 9, ids.shape), rng.integers(0, K, (experts, N))
    inputs = {"up_a": x, "experts": ids, "weights": weights}
    inputs["up_b"], inputs["up_b_scales"] = selecting(columns, K)
    inputs["down_b"], inputs["down_b_scales"] = selecting(np.tile(np.arange(N), (experts, 1)), N)

    operands = Operand("bfloat16"), Operand("mxfp4", batched=True)
    request = format and Quantization(format, "rceil" if format == "mxfp4" else None)
    up = Matmul(experts, ids.size, N, K, *operands, "bfloat16", quantize_a=request, grouped=True)
    down = Matmul(experts, ids.size, N, N, *operands, "float32", grouped=True)
    problem = Mlp(up, down, Routing(experts, CHOICES, "float32"))
    first = Config(mainloop, 64, 128, 256, 256 if mainloop == "fp8" else 64)
    second = Config("ordered", 64, 128, 256, 64)
    config = layer.Config(False, False, ("hopper_gemm", first), ("hopper_gemm", second))
    (kernel,) = (each for each in select.KERNELS if each.name == "hopper_layer")

    def plan_for(target):
        # With three SMs, more than six rows count as many.
        plan = kernel.plan(problem, dataclasses.replace(target, sm_count=3), config)
        assert [step.symbol for step in plan.steps[:-3]] == first_launches
        return plan

    got = run_plan(plan_for, problem, inputs)["out"]
    values = oracle.quantized(x, format, request.rule) if format else x.astype(float)
    shares = (ids[..., None] == np.arange(experts)) * weights[..., None]
    np.testing.assert_array_equal(got, np.einsum("tje,ten->tn", shares, values[:, columns]))
