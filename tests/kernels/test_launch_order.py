"""A plan's last launch must not let the next kernel start early."""

import re

import pytest

from jax_fp4_kernels import select
from jax_fp4_kernels.core.plan import Launch
from jax_fp4_kernels.core.problem import (
    Dequantize,
    Epilogue,
    Matmul,
    Operand,
    Quantization,
    Quantize,
)
from jax_fp4_kernels.core.target import TARGETS

NVFP4 = Operand("nvfp4", "plain", True, "matrix")
DENSE = Operand("bfloat16", batched=True)


def product(m, a, **options):
    return Matmul(1, m, 256, 512, a, NVFP4, "bfloat16", **options)


def starts_next(launch):
    entries = re.split(r"\.entry\s+", launch.binary.assembly)
    (text,) = (entry for entry in entries if re.match(rf"{launch.symbol}\b", entry))
    return "griddepcontrol.launch_dependents" in text


@pytest.mark.parametrize(
    "name, target, problem",
    [
        ("cuda_quantize", "sm_90", Quantize(1, 64, 512, "bfloat16", NVFP4, "nearest")),
        ("cuda_dequantize", "sm_90", Dequantize(1, 64, 512, NVFP4, "bfloat16")),
        ("hopper_gemv", "sm_90", product(1, Operand("float32"))),
        ("hopper_decode", "sm_90", product(4, DENSE, quantize_a=Quantization("nvfp4", "nearest"))),
        ("hopper_gemm", "sm_90", product(512, NVFP4)),
        ("cute_nvfp4_gemv", "sm_100", product(1, NVFP4)),
        ("cublaslt_nvfp4_gemm", "sm_100", product(128, NVFP4, epilogue=Epilogue("float32"))),
    ],
)
def test_all_but_the_last_launch_start_the_next(name, target, problem):
    pytest.importorskip("cutlass" if name.startswith("cute") else "cuda.bindings")
    (kernel,) = (k for k in select.KERNELS if k.name == name)
    plan = kernel.plan(problem, TARGETS[target], kernel.configs(problem, TARGETS[target])[0])
    *earlier, last = (step for step in plan.steps if isinstance(step, Launch))
    assert all(map(starts_next, earlier))
    assert not starts_next(last)
