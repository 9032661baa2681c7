"""Which kernel is chosen for GPUs that are not attached."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness.problems import product
from jax_fp4._backend import devices, dispatch
from jax_fp4_kernels import select, triton
from jax_fp4_kernels.core.problem import Epilogue, Operand, Quantization
from jax_fp4_kernels.core.target import TARGETS, Feature

PREPARED = Operand("nvfp4", "blocked", global_scale="tensor")


def chosen(p, target, name=None):
    return select.rank([p], target, name)[0].kernel.name


@pytest.mark.parametrize(
    "m,kernel", [(1, "ampere_gemv"), (16, "ampere"), (32, "triton_gemm"), (256, "triton_gemm")]
)
def test_a_b200_leaves_mma_sync_after_a_few_rows(m, kernel):
    assert chosen(product(m, 8192, 8192, "bfloat16", PREPARED), TARGETS["sm_100"]).startswith(
        kernel
    )


@pytest.mark.parametrize(
    "scope,bias,kernel",
    [("tensor", None, "cublaslt"), (None, None, "triton"), ("tensor", "bfloat16", "triton")],
)
def test_cublaslt_serves_only_without_a_float32_copy_of_the_result(scope, bias, kernel):
    options = {"quantize_a": Quantization("nvfp4", "nearest", scope), "epilogue": Epilogue(bias)}
    p = product(2048, 8192, 4096, "bfloat16", PREPARED, "bfloat16", **options)
    assert chosen(p, TARGETS["sm_100"]).startswith(kernel)


@pytest.mark.parametrize("name", ["sm_89", "sm_120"])
def test_naming_the_kernel_that_serves_changes_nothing(name):
    p = product(1, 512, 512, "bfloat16", PREPARED)
    usual = dispatch.choose([[p]], "cuda", TARGETS[name], None)
    for asked in usual.family, usual.kernel.name:
        assert dispatch.choose([[p]], "cuda", TARGETS[name], asked).plan == usual.plan


def test_other_kernels_stand_in_where_the_ampere_family_refuses(monkeypatch):
    refusing = (replace(k, why_not=lambda *_: "no") for k in select.KERNELS if k.family == "ampere")
    monkeypatch.setattr(select, "KERNELS", (*refusing, *triton.KERNELS))
    p = product(8, 512, 512, "bfloat16", "nvfp4")
    assert chosen(p, TARGETS["sm_89"], "ampere").startswith("triton")


def attached(capability, count):
    own = {"device_kind": "new", "core_count": count, "shared_memory_per_block_optin": 320 << 10}
    return devices.target_of(SimpleNamespace(compute_capability=capability, **own))


def test_unknown_gpus_are_treated_as_their_family():
    assert attached("10.7", 200).has(Feature.TCGEN05) and attached("10.7", 200).sm_count == 200
    assert attached("13.0", 200).features == TARGETS["sm_80"].features
    assert attached("gfx1100", 48).sm_count == TARGETS["gfx1100"].sm_count
    assert attached("gfx942:sramecc+", 304).sm_count == 304


@pytest.mark.parametrize(
    "capability,instruction", [("10.7", "tcgen05.mma"), ("gfx1250", "v_wmma_scale")]
)
def test_the_newest_gpus_get_their_fp4_instruction(capability, instruction):
    pytest.importorskip("triton", minversion="3.9")
    target, p = attached(capability, 200), product(512, 512, 512, "mxfp4", "mxfp4")
    plan = dispatch.choose([[p]], target.platform, target, None).plan
    assert any(instruction in step.binary.assembly for step in plan.steps)
