"""What Hopper's kernels choose and compile to, which needs no GPU."""

import dataclasses

import pytest

from harness import sass
from harness.layers import gated_mlp
from jax_fp4._backend import dispatch
from jax_fp4_kernels import select
from jax_fp4_kernels.core.encoding import encode
from jax_fp4_kernels.core.problem import (
    Epilogue,
    Matmul,
    Operand,
    Quantization,
    Routing,
    round_up,
)
from jax_fp4_kernels.core.target import TARGETS

HOPPER = TARGETS["sm_90"]


def problem(format, m, n=8192, k=8192, a="bfloat16", experts=None, **options):
    b = Operand(format, "plain", bool(experts), "matrix" if format == "nvfp4" else None)
    return Matmul(
        experts or 1, m, n, k, Operand(a), b, "bfloat16", grouped=bool(experts), **options
    )


def chosen(p):
    kernel = select.rank([p], HOPPER)[0].kernel
    return kernel, kernel.configs(p, HOPPER)[0]


def test_few_rows_decode_and_many_use_wgmma():
    assert chosen(problem("nvfp4", 1))[0].name == "hopper_gemv"
    assert chosen(problem("nvfp4", 1, k=8208))[0].name == "hopper_decode"
    assert chosen(problem("nvfp4", 4, 2048, 2048))[0].name == "hopper_decode"
    assert chosen(problem("nvfp4", 64))[0].name == "hopper_gemm"
    assert chosen(problem("mxfp4", 4, 5760, 2880, experts=32))[0].name == "hopper_gemv"
    assert chosen(problem("mxfp4", 512, quantize_a=Quantization("fp8")))[1].mainloop == "fp8"
    assert chosen(problem("mxfp4", 512, a="mxfp4"))[1].mainloop == "fp8"


@pytest.mark.parametrize(
    "format, layout, k, advice",
    [("nvfp4", "plain", 4112, "pad K with zeros"), ("mxfp4", "aiter", 4096, "jax_fp4.prepare")],
)
def test_many_rows_in_the_kernel_for_few_give_a_warning(format, layout, k, advice):
    pytest.importorskip("nvidia.cu13")

    def warning(m, kernel=None):
        p = dataclasses.replace(problem(format, m, 4096, k), b=Operand(format, layout))
        choice = dispatch.choose([[p]], "cuda", HOPPER, kernel)
        assert choice.kernel.name == "hopper_decode"
        return choice.warning

    assert advice in warning(512)
    assert warning(4) is None
    assert warning(512, "hopper_decode") is None


def test_a_thousand_sizes_share_a_few_configurations():
    assert len({chosen(problem("mxfp4", m))[1] for m in range(1, 1001)}) <= 32


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("a", ["bfloat16", "float32"])
def test_a_long_batch_has_a_configuration_that_needs_no_permuted_copy(format, a):
    for k in 2880, 16384:
        kernel, config = chosen(problem(format, 1 << 17, 128256, k, a))
        assert (kernel.name, config.mainloop) == ("hopper_gemm", "ordered")


@pytest.mark.parametrize(
    "p, instruction",
    [
        (problem("nvfp4", 1), "HMMA"),
        (problem("nvfp4", 1, a="nvfp4"), "HMMA"),
        (problem("nvfp4", 8, 2048, 2048), "HMMA"),
        (problem("mxfp4", 4, 5760, 2880, experts=32), "HMMA"),
        (problem("nvfp4", 32), "HGMMA"),
        (problem("mxfp4", 128, 4096, 2880, a="float32", epilogue=Epilogue("float32")), "HGMMA"),
        (problem("nvfp4", 256), "HGMMA"),
        (problem("nvfp4", 512, 1536, 2048, experts=128), "HGMMA"),
        (problem("nvfp4", 64, 5376, 21504), "HGMMA"),
        (problem("mxfp4", 512, a="float16"), "HGMMA"),
        (problem("mxfp4", 8192, 5760, 2880, experts=32), "HGMMA"),
        (problem("nvfp4", 8192, 5760, 2880, experts=32), "HGMMA"),
        (problem("mxfp4", 64, quantize_a=Quantization("fp8")), "QGMMA"),
        (problem("mxfp4", 1024, quantize_a=Quantization("fp8")), "QGMMA"),
        (problem("mxfp4", 1024, a="mxfp4"), "QGMMA"),
    ],
)
def test_machine_code(p, instruction):
    pytest.importorskip("nvidia.cu13")
    kernel, config = chosen(p)
    plan = kernel.plan(p, HOPPER, config)
    encode(plan, p.inputs, p.outputs)  # Raises if an argument or a descriptor does not fit.
    fixup = 4 * config.block_m * config.block_n * HOPPER.sm_count
    assert plan.scratch_bytes <= 4 * p.m * round_up(p.k, 128) + fixup + 4096

    text = sass.disassemble(plan.steps[-1].binary)
    assert instruction in text
    assert "STACK:0 " in text
    if kernel.name == "hopper_gemm":
        # Where ptxas gives up on overlapping wgmma, it waits after every one.
        assert text.count("WARPGROUP.DEPBAR") < text.count(instruction)
        # Where it suspects divergence, it gives up uniform registers, which slows the loop.
        assert "BSSY" not in sass.main_loop(text, instruction)
        # setmaxnreg hangs if the block starts with fewer registers than it hands out.
        threads = plan.steps[-1].threads
        if "USETMAXREG" in text:
            assert f"REG:{65536 // threads // 8 * 8} " in text


@pytest.mark.parametrize(
    "m, routing, launches",
    [
        (1, None, ["hopper_gemv", "hopper_gemv"]),
        (64, None, ["cuda_widen", "hopper_gemm", "hopper_gemm"]),
        (1, Routing(32, 4, "float32"), ["hopper_gemv", "hopper_gemv"]),
        (
            64,
            Routing(32, 4, "float32"),
            ["cuda_dispatch", "hopper_gemm", "hopper_gemm", "cuda_combine"],
        ),
        (
            512,
            Routing(32, 4, "float32"),
            ["cuda_route", "cuda_dispatch", "hopper_gemm", "hopper_gemm", "cuda_combine"],
        ),
    ],
)
@pytest.mark.parametrize("f", [7104, 7168])
def test_a_layer_has_no_launch_between_its_products(m, f, routing, launches):
    pytest.importorskip("nvidia.cu13")
    w = Operand("mxfp4", batched=routing is not None)
    p = gated_mlp(m, 4096, f, w, routing)
    kernel, config = chosen(p)
    plan = kernel.plan(p, HOPPER, config)
    encode(plan, p.inputs, p.outputs)
    assert [step.symbol for step in plan.steps] == launches
    starts_next = ["launch_dependents" in step.binary.assembly for step in plan.steps]
    assert starts_next == [True] * (len(launches) - 1) + [False]
