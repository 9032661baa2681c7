"""What Triton compiles for each target. Nothing here needs a GPU."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from harness.code_object import assert_arguments_match, kernel_metadata
from harness.layers import gated_mlp
from harness.problems import product
from harness.sass import disassemble, main_loop, resources
from jax_fp4._backend import native
from jax_fp4_kernels import select
from jax_fp4_kernels.core.encoding import encode
from jax_fp4_kernels.core.expression import Expression, Function, Input, Node
from jax_fp4_kernels.core.kernel import CompileError, Unavailable
from jax_fp4_kernels.core.problem import Epilogue, Operand, Quantization, Quantize, Routing
from jax_fp4_kernels.core.target import TARGETS, Feature
from jax_fp4_kernels.triton import DECODE, FP8_GEMM, GEMM, LAYER, QUANTIZE, tiles

pytest.importorskip("triton", minversion="3.9")

NATIVE = {
    ("sm_100", "mxfp4"): r"tcgen05\.mma\S*mxf4\.block_scale",
    ("sm_100", "nvfp4"): r"tcgen05\.mma\S*mxf4nvf4\.block_scale",
    ("sm_120", "mxfp4"): r"mma\.sync\S*block_scale\S*e2m1\.e2m1\.f32\.ue8m0",
    ("sm_120", "nvfp4"): r"mma\.sync\S*block_scale\S*e2m1\.e2m1\.f32\.ue4m3",
    ("sm_100", "fp8"): r"tcgen05\.mma\S*mxf8f6f4\.block_scale",
    ("gfx950", "fp8"): r"(?m)v_mfma_scale_f32\S* .*cbsz:4$|v_mfma_scale_f32\S* .*\] blgp:4$",
    ("gfx950", "mxfp4"): r"v_mfma_scale_f32\S* .*cbsz:4 blgp:4",
}
RULES = {"nvfp4": "nearest", "mxfp4": "floor", "fp8": None}
BFLOAT16_MMA = r"mma\S*\.bf16|tcgen05\.mma\S*kind::f16|v_[mw]\w+_f32_\w+bf16"


def default_plan(p, name, kernel=GEMM):
    return kernel.plan(p, TARGETS[name], kernel.configs(p, TARGETS[name])[0])


def checked_steps(p, name, kernel=GEMM, config=None):
    """The plan's launches, after checking that each binary can be launched."""
    target = TARGETS[name]
    steps = kernel.plan(p, target, config or kernel.configs(p, target)[0]).steps
    for step in (step for step in steps if step.binary.compiler.startswith("Triton")):
        image = step.binary.image
        assert image[:4] == b"\x7fELF" and image[18] == {"cuda": 190, "rocm": 224}[target.platform]
        if target.platform == "cuda":
            usage = re.search(rf"Function {step.symbol}:\n.*", resources(step.binary))[0]
            assert " STACK:0 " in usage and " LOCAL:0 " in usage, usage
            static = int(re.search(r"SHARED:(\d+)", usage)[1])
            assert re.search(rf"\.reqntid {step.threads}\b", step.binary.assembly)
            assert step.binary.metadata["tensor_memory_columns"] <= 512
        else:
            metadata = kernel_metadata(image)
            assert metadata[".vgpr_spill_count"] == metadata[".private_segment_fixed_size"] == 0
            assert_arguments_match(step)
            static = metadata[".group_segment_fixed_size"]
        assert static + step.shared_bytes <= target.shared_bytes
    return steps


def checked_product(p, name, kernel=GEMM, config=None):
    steps = checked_steps(p, name, kernel, config)
    return next(step for step in steps if step.symbol in ("gemm", "decode"))


def checked_gemm(p, name, kernel=GEMM):
    """The product's assembly."""
    return checked_product(p, name, kernel).binary.assembly


@pytest.mark.parametrize("kernel,m", [(DECODE, 16), (GEMM, 2048)], ids=["decode", "gemm"])
@pytest.mark.parametrize("name", TARGETS)
def test_dense_activations_fit_every_target_and_use_its_mma(name, kernel, m):
    format = ("mxfp4", "nvfp4")[(list(TARGETS).index(name) + (kernel is GEMM)) % 2]
    p = product(m, 8192, 4096, "bfloat16", format, "bfloat16")
    instruction = r"fma\.rn\.f32" if name == "sm_75" else BFLOAT16_MMA
    assert re.search(instruction, checked_gemm(p, name, kernel))


def layer(name, a, b, grouped=False, **options):
    """A large product, with the weights as `prepare` gives them."""
    layout = "blocked" if name.startswith("sm_") else "aiter" if b == "mxfp4" else "plain"
    weights = Operand(b, layout, grouped, "matrix" if b == "nvfp4" else None)
    if a in RULES:
        a, options["quantize_a"] = "bfloat16", Quantization(a, RULES[a])
    return product(
        4096, 4096, 4096, a, weights, "bfloat16", 1 + 7 * grouped, grouped=grouped, **options
    )


def every_tile(*cases):
    found = []
    for name, a, b in cases:
        for i, tile in enumerate(tiles.all_tiles(layer(name, a, b), TARGETS[name])):
            label = f"{name}-{a}-{b}-{tile.block_m}"
            found.append(pytest.param(name, layer(name, a, b, grouped=i % 2 == 0), tile, id=label))
    return pytest.mark.parametrize("name,p,tile", found)


def assert_pipelined(name, p, tile, step):
    """The best instruction, asynchronous loads, and at least three iterations in flight."""
    assembly, family = step.binary.assembly, {"sm_121": "sm_120"}.get(name, name)
    family = "sm_100" if TARGETS[name].has(Feature.TCGEN05) else family
    assert re.search(NATIVE.get((family, p.a_values), BFLOAT16_MMA), assembly)
    assert (p.a_values == "bfloat16") == bool(re.search(BFLOAT16_MMA, assembly))
    assert ("global_load_lds" if name == "gfx950" else "cp.async.bulk.tensor") in assembly
    assert ("tcgen05.mma" in assembly) == (family == "sm_100")
    if family in ("sm_100", "sm_120"):  # Warps are specialised.
        assert step.threads > 32 * tile.warps
    if family == "sm_120":
        loop = main_loop(disassemble(step.binary), ("HMMA", "OMMA"))
        assert not any(opcode.startswith("UTMALDG") for opcode in loop)
    if p.a_values == "bfloat16" and name != "sm_90":
        assert re.search(r"cvt\.rn\.bf16x2\.e2m1x2|v_cvt_scalef32_pk_\w+_fp4", assembly)
    a_bytes = {"bfloat16": 2, "fp8": 1}.get(p.a_values, 0.5) * tile.block_m
    in_registers = tile.block_m == 16
    buffers = step.shared_bytes // (tile.block_k * (a_bytes + tile.block_n / 2))
    assert buffers + in_registers >= 3


@every_tile(
    ("sm_100", "nvfp4", "nvfp4"),
    ("sm_100", "fp8", "mxfp4"),
    ("sm_100", "bfloat16", "mxfp4"),
    ("sm_120", "nvfp4", "nvfp4"),
    ("sm_120", "bfloat16", "nvfp4"),
    ("gfx950", "mxfp4", "mxfp4"),
    ("gfx950", "fp8", "mxfp4"),
    ("gfx950", "bfloat16", "mxfp4"),
)
def test_every_tile_is_native_and_pipelined(name, p, tile):
    assert_pipelined(name, p, tile, checked_product(p, name, GEMM, tile))


@pytest.mark.parametrize(
    "name,a,b,pairing",
    [
        ("sm_90", "bfloat16", "nvfp4", None),
        ("sm_100", "mxfp4", "mxfp4", "halves"),
        ("sm_103", "nvfp4", "nvfp4", "interleaved"),
        ("sm_110", "bfloat16", "nvfp4", "halves"),
        ("sm_121", "mxfp4", "mxfp4", "interleaved"),
        ("gfx950", "mxfp4", "mxfp4", "halves"),
        ("sm_120", "nvfp4", "nvfp4", "halves"),
        ("sm_100", "fp8", "mxfp4", "halves"),
        ("sm_103", "nvfp4", "nvfp4", "halves"),
    ],
)
def test_the_other_targets_and_gated_epilogues_are_too(name, a, b, pairing):
    nodes = (Node("product"), Node("product", (), 1), Node("tanh", (0,)), Node("mul", (2, 1)))
    function = pairing and Function(Expression(nodes), pairing)
    p = layer(name, a, b, epilogue=Epilogue("bfloat16", function=function))
    tile = GEMM.configs(replace(p, m=8) if name == "sm_103" else p, TARGETS[name])[0]
    assert_pipelined(name, p, tile, checked_product(p, name, GEMM, tile))
    if name == "gfx950":
        checked_product(replace(p, m=4, quantize_a=None), name, DECODE)


@pytest.mark.parametrize(
    "name,a,b,m",
    [
        ("sm_100", "nvfp4", "nvfp4", 8),
        ("sm_100", "bfloat16", "mxfp4", 4096),
        ("sm_120", "mxfp4", "mxfp4", 4096),
        ("gfx950", "mxfp4", "mxfp4", 4096),
        ("gfx942", "bfloat16", "nvfp4", 1),
    ],
)
def test_a_transformed_input_and_four_weights_take_one_launch_each(name, a, b, m):
    inputs = Input("matrix", "bfloat16"), Input("column", "float32")
    scaled = Expression((Node("input"), Node("input", (), 1), Node("mul", (0, 1))), inputs)
    p = layer(name, a, b, prologue=replace(scaled, rotation=32), parts=(2048, 1024, 512, 512))
    kernel = DECODE if m == 1 else GEMM
    p = replace(p, m=m)
    assert kernel.refusal(p, TARGETS[name]) is None
    config = kernel.configs(p, TARGETS[name])[0]
    symbols = [step.symbol for step in checked_steps(p, name, kernel, config)]
    native.module.check_plan(
        encode(kernel.plan(p, TARGETS[name], config), p.inputs, p.outputs).plan
    )
    product = "decode" if m == 1 else "gemm"
    assert symbols == ["prologue", product] + ["sum_splits"] * (config.split_k > 1)


@pytest.mark.parametrize(
    "name,instruction",
    [
        ("sm_89", r"mma\.sync\S*e4m3\.e4m3"),
        ("sm_100", r"tcgen05\.mma\S*kind::f8f6f4"),
        ("sm_120", r"mma\.sync\S*e4m3\.e4m3"),
        ("gfx942", r"v_mfma_f32_\w+_fp8_fp8"),
        ("gfx950", r"v_mfma\w+_f8f6f4|v_mfma_f32_\w+_fp8_fp8"),
    ],
)
def test_many_rows_with_rounded_weights_get_the_fp8_tensor_cores(name, instruction):
    p = layer(name, "fp8", "nvfp4", round_b_to_fp8=True)
    assert select.rank([p], TARGETS[name])[0].kernel is FP8_GEMM
    assert select.rank([replace(p, m=64)], TARGETS[name])[0].kernel is not FP8_GEMM
    assert re.search(instruction, checked_gemm(p, name, FP8_GEMM))


@pytest.mark.parametrize("name", ["sm_100", "gfx950"])
def test_an_expert_layer_in_fp4_needs_no_pass_between_its_products(name):
    p = gated_mlp(2048, 2048, 1024, layer(name, "mxfp4", "mxfp4", True).b, Routing(8, 2, "float32"))
    up, down = (replace(q, quantize_a=Quantization("mxfp4", "floor")) for q in (p.up, p.down))
    p = replace(p, up=up, down=down)
    assert select.rank([p], TARGETS[name])[0].kernel is LAYER
    symbols = [step.symbol for step in checked_steps(p, name, LAYER)]
    assert symbols.count("gemm") == 2 and sum("quantize" in symbol for symbol in symbols) == 1


def test_a_cuda_12_driver_gets_binaries_from_its_own_assembler(monkeypatch):
    monkeypatch.setenv("JAX_FP4_CUDA_VERSION", "12")
    p = replace(layer("sm_100", "bfloat16", "nvfp4"), m=64)
    assert ".version 8." in checked_gemm(p, "sm_100")


def test_gfx950_quantizes_few_rows_inside_the_gemm(tmp_path):
    b, even = Operand("mxfp4", "aiter"), Quantization("mxfp4", "even")
    p = product(4, 2880, 512, "bfloat16", b, "bfloat16", quantize_a=even)
    assert re.search(NATIVE["gfx950", "mxfp4"], checked_gemm(p, "gfx950"))
    assert len(default_plan(p, "gfx950").steps) == 1


@pytest.mark.parametrize(
    "name,a", [("sm_100", "mxfp4"), ("sm_89", "float32"), ("gfx942", "bfloat16")]
)
def test_experts_compile(name, a):
    b = Operand("mxfp4", batched=True)
    p = product(8192, 5760, 2880, a, b, "bfloat16", 32, epilogue=Epilogue("bfloat16"), grouped=True)
    assert re.search(NATIVE.get((name, a), BFLOAT16_MMA), checked_gemm(p, name))


@pytest.mark.parametrize(
    "name,format", [("gfx950", "mxfp4"), ("gfx942", "nvfp4"), ("gfx1201", "mxfp4")]
)
def test_the_quantizer_of_gradients_keeps_a_block_in_one_lane(name, format):
    q = Operand(format, "plain", True, "matrix" if format == "nvfp4" else None)
    options = {"stochastic": True, "transposed": True, "hadamard": True}
    p = Quantize(1, 512, 512, "bfloat16", q, "rceil" if format == "mxfp4" else "nearest", **options)
    assembly = checked_steps(p, name, QUANTIZE)[-1].binary.assembly
    assert not re.search("_dpp|permlane|permute|ds_swizzle", assembly)


def test_sizes_and_epilogues_share_a_binary():
    p = product(8, 4096, 4096, "bfloat16", "nvfp4", "bfloat16")
    others = [
        *(replace(p, m=m) for m in (1, 7, 16)),
        replace(p, n=1000, k=14336, batch=3),
        replace(p, b=Operand("nvfp4", global_scale="row"), epilogue=Epilogue("float16")),
    ]
    tile = tiles.all_tiles(p, TARGETS["sm_80"])[0]
    assert len({GEMM.plan(q, TARGETS["sm_80"], tile).steps[0].binary for q in (p, *others)}) == 1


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


def test_an_old_triton_says_how_to_upgrade(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    with pytest.raises(Unavailable, match=r"3\.6\.0 is too old.*pip install 'triton"):
        default_plan(product(8, 63, 64, "bfloat16", Operand("nvfp4", "blocked")), "sm_86")


def test_a_kernel_that_outgrows_shared_memory_is_refused():
    p, small = (
        product(8, 4096, 4096, "bfloat16", "nvfp4"),
        replace(TARGETS["sm_80"], shared_bytes=1024),
    )
    with pytest.raises(CompileError, match="shared memory"):
        GEMM.plan(p, small, GEMM.configs(p, small)[0])
