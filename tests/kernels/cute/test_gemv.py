"""The CuTe DSL GEMV: what it compiles to, and its results on a GPU."""

import importlib.util
import re
import sys
from dataclasses import replace

import pytest

from harness.products import check_extreme_global_scales, check_product
from jax_fp4._backend import devices
from jax_fp4_kernels.core import cache
from jax_fp4_kernels.core.encoding import encode
from jax_fp4_kernels.core.kernel import Unavailable
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Operand
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.cute.gemv import GEMV, Config

needs_dsl = pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs the CuTe DSL")


def gemv(n, k, batch, layout="plain"):
    operand = Operand("nvfp4", layout, True)
    return Matmul(batch, 1, n, k, operand, operand, "float16")


SMALL = gemv(128, 256, 1)
# GPU MODE's test shapes as (N, K, batch), then ragged ones with every option.
TASK = [(128, 256, 1), (128, 1536, 1), (128, 3072, 1), (256, 7168, 1), (2432, 4608, 2)]
TASK += [(384, 7168, 2), (512, 512, 2), (512, 4096, 2), (512, 1536, 2)]
PROBLEMS = [
    *(gemv(*shape, layout) for shape in TASK for layout in ("plain", "blocked")),
    gemv(1, 1, 1),
    gemv(131, 1100, 3, "blocked"),
    gemv(7, 40000, 2),
    Matmul(
        3,
        1,
        77,
        75,
        Operand("nvfp4", "plain", False, "tensor"),
        Operand("nvfp4", "blocked", True, "row"),
        "bfloat16",
        Epilogue("float32"),
    ),
    Matmul(
        2,
        1,
        258,
        2080,
        Operand("nvfp4", "blocked", True, "row"),
        Operand("nvfp4", "plain", False, "matrix"),
        "float32",
        Epilogue("bfloat16"),
    ),
]


def default_plan(p, target):
    return GEMV.plan(p, target, GEMV.configs(p, target)[0])


@needs_dsl
@pytest.mark.parametrize(
    ("target", "decode"),
    [("sm_90", "dp4a"), *((f"sm_{n}", "cvt.rn.f16x2.e2m1x2") for n in (100, 110, 120))],
)
def test_compiles_with_the_targets_decode(target, decode):
    for p in (SMALL, PROBLEMS[-2]):
        plan = default_plan(p, TARGETS[target])
        encode(plan, p.inputs, p.outputs)  # Compares the arguments with the kernel's parameters.
        ptx = plan.steps[0].binary.assembly
        assert decode in ptx and ".local" not in ptx
        # The DSL drops the indices along any axis of the grid that it knows to be 1.
        assert {"x", "y"} <= set(re.findall(r"%ctaid\.(\w)", ptx))


def hide_dsl(monkeypatch):
    monkeypatch.setitem(sys.modules, "cutlass", None)
    monkeypatch.setattr(cache, "_memory", {})


@needs_dsl
def test_a_filled_cache_serves_other_shapes_without_the_dsl(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_FP4_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", {})
    (compiled,) = default_plan(SMALL, TARGETS["sm_90"]).steps
    hide_dsl(monkeypatch)
    (served,) = default_plan(gemv(7168, 16384, 4, "blocked"), TARGETS["sm_90"]).steps
    assert (served.binary, served.symbol) == (compiled.binary, compiled.symbol)


def test_a_missing_dsl_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_FP4_CACHE_DIR", str(tmp_path))
    hide_dsl(monkeypatch)
    with pytest.raises(Unavailable, match="pip install 'nvidia-cutlass-dsl"):
        default_plan(SMALL, TARGETS["sm_90"])


@pytest.mark.parametrize(
    ("p", "target", "reason"),
    [
        (SMALL, "sm_89", "Hopper or Blackwell"),
        (SMALL, "gfx950", "Hopper or Blackwell"),
        (replace(SMALL, m=2), "sm_100", "M = 1"),
        (replace(SMALL, b=Operand("mxfp4")), "sm_100", "two NVFP4"),
        (replace(SMALL, grouped=True), "sm_100", "grouped"),
        (replace(SMALL, batch=70000), "sm_100", "70000"),
    ],
)
def test_refusals(p, target, reason):
    assert reason in GEMV.why_not(p, TARGETS[target])


def check_on_gpu(on_gpu, p, config=None, check=check_product):
    target = devices.target_for("cuda")
    if refusal := GEMV.why_not(p, target):
        pytest.skip(refusal)
    try:
        plan = GEMV.plan(p, target, config or GEMV.configs(p, target)[0])
    except Unavailable as error:
        pytest.skip(str(error))
    check(on_gpu, lambda _: plan, p)


@pytest.mark.gpu
@pytest.mark.parametrize("p", PROBLEMS, ids=lambda p: f"{p.batch}x{p.n}x{p.k}-{p.b.layout}")
def test_matches_the_oracle(on_gpu, p):
    check_on_gpu(on_gpu, p)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [Config(1, 8), Config(8, 2), Config(3, 4)], ids=str)
def test_any_configuration_matches_the_oracle(on_gpu, config):
    check_on_gpu(on_gpu, gemv(133, 5152, 2), config)


@pytest.mark.gpu
def test_two_global_scales_whose_product_float32_cannot_hold(on_gpu):
    operand = Operand("nvfp4", "plain", True, "matrix")
    p = Matmul(3, 1, 16, 32, operand, operand, "float32")
    check_on_gpu(on_gpu, p, check=check_extreme_global_scales)
