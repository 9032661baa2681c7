"""What Triton compiles for each target. Nothing here needs a GPU."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.code_object import assert_arguments_match, kernel_metadata
from harness.problems import product
from jax_fp4_kernels.core.kernel import CompileError, Unavailable
from jax_fp4_kernels.core.problem import Epilogue, Operand, Quantization, Quantize
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.triton import DECODE, GEMM, QUANTIZE

triton = pytest.importorskip("triton", minversion="3.9")

NATIVE = {
    ("sm_100", "mxfp4"): r"tcgen05\.mma\S*mxf4\.block_scale",
    ("sm_100", "nvfp4"): r"tcgen05\.mma\S*mxf4nvf4\.block_scale",
    ("sm_120", "mxfp4"): r"mma\.sync\S*block_scale\S*e2m1\.e2m1\.f32\.ue8m0",
    ("sm_120", "nvfp4"): r"mma\.sync\S*block_scale\S*e2m1\.e2m1\.f32\.ue4m3",
    ("gfx950", "mxfp4"): r"v_mfma_scale_f32\S* .*cbsz:4 blgp:4",
}
BFLOAT16_MMA = r"mma\S*\.bf16|tcgen05\.mma\S*kind::f16|v_[mw]\w+_f32_\w+bf16"


def default_plan(p, name, kernel=GEMM):
    return kernel.plan(p, TARGETS[name], kernel.configs(p, TARGETS[name])[0])


def checked_steps(p, name, folder, kernel):
    """The plan's launches, once every binary is found fit to launch."""
    target, steps = TARGETS[name], default_plan(p, name, kernel).steps
    for step in steps:
        image = step.binary.image
        assert image[:4] == b"\x7fELF" and image[18] == {"cuda": 190, "rocm": 224}[target.platform]
        if target.platform == "cuda":
            (folder / "kernel.cubin").write_bytes(image)
            tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
            usage = subprocess.check_output(
                [tool, "-res-usage", folder / "kernel.cubin"], text=True
            )
            assert f"Function {step.symbol}:" in usage
            assert " STACK:0 " in usage and " LOCAL:0 " in usage, usage
            static = int(re.search(r"SHARED:(\d+)", usage)[1])
            assert re.search(rf"\.reqntid {step.threads}\b", step.binary.assembly)
        else:
            metadata = kernel_metadata(image)
            assert metadata[".vgpr_spill_count"] == metadata[".private_segment_fixed_size"] == 0
            assert_arguments_match(step)
            static = metadata[".group_segment_fixed_size"]
        assert static + step.shared_bytes <= target.shared_bytes
    return steps


def checked_gemm(p, name, folder, kernel=GEMM):
    """The product's assembly."""
    steps = checked_steps(p, name, folder, kernel)
    return next(step.binary.assembly for step in steps if step.symbol in ("gemm", "decode"))


@pytest.mark.parametrize("kernel,m", [(DECODE, 16), (GEMM, 2048)], ids=["decode", "gemm"])
@pytest.mark.parametrize("name", TARGETS)
def test_dense_activations_fit_every_target_and_use_its_mma(name, kernel, m, tmp_path):
    format = ("mxfp4", "nvfp4")[(list(TARGETS).index(name) + (kernel is GEMM)) % 2]
    p = product(m, 8192, 4096, "bfloat16", format, "bfloat16")
    instruction = r"fma\.rn\.f32" if name == "sm_75" else BFLOAT16_MMA
    assert re.search(instruction, checked_gemm(p, name, tmp_path, kernel))


@pytest.mark.parametrize("m", [8, 2048])
@pytest.mark.parametrize(
    "name,instruction",
    [
        ("sm_100", r"tcgen05\.mma\S*mxf8f6f4\.block_scale"),
        ("gfx950", r"(?m)v_mfma_scale_f32\S* .*cbsz:4$|v_mfma_scale_f32\S* .*\] blgp:4$"),
    ],
)
def test_fp8_meets_mxfp4_in_the_block_scaled_instruction(name, instruction, m, tmp_path):
    p = product(m, 4096, 4096, Operand("fp8", global_scale="row"), "mxfp4", "bfloat16")
    assembly = checked_gemm(p, name, tmp_path)
    assert re.search(instruction, assembly) and not re.search(BFLOAT16_MMA, assembly)


@pytest.mark.parametrize("m", [8, 2048])
@pytest.mark.parametrize("name,format", NATIVE)
def test_two_fp4_operands_use_the_block_scaled_instruction(name, format, m, tmp_path):
    assembly = checked_gemm(product(m, 4096, 4096, format, format, "bfloat16"), name, tmp_path)
    assert re.search(NATIVE[name, format], assembly)
    assert not re.search(BFLOAT16_MMA, assembly)


def test_gfx950_quantizes_few_rows_inside_the_gemm(tmp_path):
    b, even = Operand("mxfp4", "aiter"), Quantization("mxfp4", "even")
    p = product(4, 2880, 512, "bfloat16", b, "bfloat16", quantize_a=even)
    assert re.search(NATIVE["gfx950", "mxfp4"], checked_gemm(p, "gfx950", tmp_path))
    assert len(default_plan(p, "gfx950").steps) == 1


@pytest.mark.parametrize(
    "name,a", [("sm_100", "mxfp4"), ("sm_89", "float32"), ("gfx942", "bfloat16")]
)
def test_experts_compile(name, a, tmp_path):
    b = Operand("mxfp4", batched=True)
    p = product(8192, 5760, 2880, a, b, "bfloat16", 32, epilogue=Epilogue("bfloat16"), grouped=True)
    assert re.search(NATIVE.get((name, a), BFLOAT16_MMA), checked_gemm(p, name, tmp_path))


@pytest.mark.parametrize(
    "name,format", [("gfx950", "mxfp4"), ("gfx942", "nvfp4"), ("gfx1201", "mxfp4")]
)
def test_the_quantizer_of_gradients_keeps_a_block_in_one_lane(name, format, tmp_path):
    q = Operand(format, "plain", True, "matrix" if format == "nvfp4" else None)
    options = {"stochastic": True, "transposed": True, "hadamard": True}
    p = Quantize(1, 512, 512, "bfloat16", q, "rceil" if format == "mxfp4" else "nearest", **options)
    assembly = checked_steps(p, name, tmp_path, QUANTIZE)[-1].binary.assembly
    assert not re.search("_dpp|permlane|permute|ds_swizzle", assembly)


def test_sizes_and_epilogues_share_a_binary():
    p = product(8, 4096, 4096, "bfloat16", "nvfp4", "bfloat16")
    others = [
        *(replace(p, m=m) for m in (1, 7, 16)),
        replace(p, n=1000, k=14336, batch=3),
        replace(p, b=Operand("nvfp4", global_scale="row"), epilogue=Epilogue("float16")),
    ]
    assert len({default_plan(q, "sm_80").steps[0].binary.image for q in (p, *others)}) == 1


def test_a_filled_cache_serves_without_triton():
    image = default_plan(product(8, 4096, 4096, "bfloat16", "nvfp4"), "sm_80").steps[0].binary.image
    script = """
import sys
sys.modules["triton"] = None
from jax_fp4_kernels.core.problem import Matmul, Operand
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.triton import DECODE, GEMM
p = Matmul(1, 8, 4096, 4096, Operand("bfloat16"), Operand("nvfp4"), "float32")
target = TARGETS["sm_80"]
sys.stdout.buffer.write(GEMM.plan(p, target, GEMM.configs(p, target)[0]).steps[0].binary.image)
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == image


def test_a_missing_triton_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(Unavailable, match="pip install 'triton"):
        default_plan(product(8, 63, 64, "bfloat16", Operand("nvfp4", "blocked")), "sm_86")


def test_a_kernel_that_outgrows_shared_memory_is_refused():
    p, small = (
        product(8, 4096, 4096, "bfloat16", "nvfp4"),
        replace(TARGETS["sm_80"], shared_bytes=1024),
    )
    with pytest.raises(CompileError, match="shared memory"):
        GEMM.plan(p, small, GEMM.configs(p, small)[0])
