"""The conversion kernels against the oracle, bit for bit."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4._reference.quantize import reference
from jax_fp4_kernels.core.encoding import encode
from jax_fp4_kernels.core.plan import LaunchPlan, Pointer
from jax_fp4_kernels.core.problem import Buffer, Dequantize, Operand, Quantize
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.cuda.quantize import Swizzle, swizzle_steps
from jax_fp4_kernels.cuda.quantize.dequantize import DEQUANTIZE
from jax_fp4_kernels.cuda.quantize.quantize import QUANTIZE

# These cover one unit, several rows per warp, a warp per row, several CTAs per row and a full GPU.
SHAPES = [(1, 1, 8), (3, 5, 72), (2, 131, 528), (1, 1, 16392), (2, 7, 9000)]
RAGGED = [(2, 3, 1), (2, 9, 75), (1, 2, 4099)]


def awkward(shape, dtype, seed=0):
    """Random values with zero blocks, negative zeros, ties, and blocks that are not finite."""
    rng = np.random.default_rng(seed)
    x = oracle.random_dense(seed, shape, np.float32)[0] * 2 ** rng.uniform(-6, 6, (*shape[:2], 1))
    if x.size > 100:
        x[:, 1::3] = np.round(x[:, 1::3] * 4) / 4
        x[:, 2::5, 32:64] = 0
        x[:, 4::50] = 0
        x.flat[rng.choice(x.size, 4)] = [np.nan, np.inf, -np.inf, -0.0]
    return x.astype(dtype)


def quantize(run, x, q, rule, given=None, seeds=None, **options):
    """`x [batch, rows, K]` through the kernel, or through XLA if `run` is None."""
    flags = (given is not None, seeds is not None)
    problem = Quantize(*x.shape, x.dtype.name, q, rule, *flags, **options)
    inputs = {"x": x.mT if problem.transposed else x, "q_global": given, "seeds": seeds}
    if run is None:
        return jax.jit(reference, static_argnums=0)(problem, inputs)
    return run(lambda target: QUANTIZE.plan(problem, target, None), problem, inputs)


def random_seeds(shape):
    return np.random.default_rng(1).integers(-(2**31), 2**31, shape[:2], np.int32)


def blocked(scales):
    """The oracle's tiles, padded with zeros."""
    used = oracle.tiled(None, np.zeros_like(scales), "blocked")[1] == 0
    return oracle.tiled(None, scales, "blocked")[1] * used


def assert_parts(got, want, layout="plain"):
    data, scales, g = want
    np.testing.assert_array_equal(got["q_scales"], scales if layout == "plain" else blocked(scales))
    np.testing.assert_array_equal(got["q"], data)
    if "q_global" in got:
        np.testing.assert_array_equal(got["q_global"].ravel(), g.ravel())


@pytest.mark.parametrize(
    ("rule", "dtype", "layout", "shapes"),
    [
        ("floor", "bfloat16", "plain", SHAPES),
        ("rceil", "float32", "blocked", RAGGED),
        ("even", "float16", "blocked", SHAPES),
    ],
)
def test_mxfp4(run, rule, dtype, layout, shapes):
    for shape in shapes:
        x = awkward(shape, dtype)
        got = quantize(run, x, Operand("mxfp4", layout, True), rule)
        assert_parts(got, oracle.quantize(x, "mxfp4", rule), layout)


@pytest.mark.parametrize("scope", ["tensor", "matrix", "row"])
@pytest.mark.parametrize(
    ("dtype", "layout", "shapes"),
    [
        ("bfloat16", "plain", SHAPES),
        ("float32", "blocked", SHAPES[:4]),
        ("float16", "plain", RAGGED),
    ],
)
def test_nvfp4_with_a_computed_or_given_global_scale(run, scope, dtype, layout, shapes):
    for shape in shapes:
        x, q = awkward(shape, dtype), Operand("nvfp4", layout, True, scope)
        g = oracle.quantize(x, "nvfp4", global_scale="row" if scope == "row" else None)[2]
        g = g.max() if scope == "tensor" else g
        assert_parts(quantize(run, x, q, "nearest"), oracle.quantize(x, "nvfp4", None, g), layout)
        g = g * np.float32(0.3)  # So that the largest blocks clip.
        got = quantize(run, x, q, "nearest", given=g)
        assert_parts(got, oracle.quantize(x, "nvfp4", None, g), layout)


@pytest.mark.parametrize(("format", "rule"), [("mxfp4", "floor"), ("nvfp4", "nearest")])
def test_every_tie_and_its_neighbours(run, format, rule):
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    near = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, 9)])
    x = np.tile(np.concatenate([near, -near, np.full((3, 2), 6, np.float32)], 1), 2)
    x = x * np.float32([1, 2**-5, 2**8, 2**-100, 2**100])[:, None, None]
    got = quantize(run, x, Operand(format, "plain", True), rule)
    assert_parts(got, oracle.quantize(x, format, rule, global_scale=1.0))


@pytest.mark.parametrize(("format", "rule"), [("mxfp4", "rceil"), ("nvfp4", "nearest")])
def test_stochastic_rounding(run, format, rule):
    x = awkward((2, 9, 1100), "bfloat16")
    seeds = random_seeds(x.shape)
    q = Operand(format, "plain", True, "row" if format == "nvfp4" else None)
    got = quantize(run, x, q, rule, seeds=seeds)
    assert_parts(got, oracle.quantize(x, format, rule, "row", oracle.noise(seeds, 1100)))


@pytest.mark.parametrize(
    ("format", "rule", "dtype", "shape", "options"),
    [
        ("mxfp4", "rceil", "bfloat16", (2, 72, 288), "transposed hadamard stochastic"),
        ("nvfp4", "nearest", "float32", (2, 68, 272), "transposed hadamard stochastic"),
        ("nvfp4", "nearest", "float16", (1, 35, 48), "hadamard"),
        ("nvfp4", "nearest", "bfloat16", (2, 67, 275), "transposed"),
        ("mxfp4", "floor", "float32", (2, 67, 75), "transposed square_blocks"),
        ("nvfp4", "nearest", "bfloat16", (2, 72, 264), "square_blocks"),
        ("mxfp4", "mse", "float16", (1, 72, 264), "transposed square_blocks"),
    ],
)
def test_tiles_match_the_oracle_and_xla(run, format, rule, dtype, shape, options):
    x, options = awkward(shape, dtype), dict.fromkeys(options.split(), True)
    seeds = random_seeds(shape) if options.pop("stochastic", False) else None
    q = Operand(format, "plain", True, "matrix" if format == "nvfp4" else None)
    if "hadamard" in options:  # Few enough bits that the transform is exact in any order.
        x = (np.round(x.astype(np.float32) * 64) / 64).astype(dtype)
    with np.errstate(invalid="ignore"):
        values = oracle.hadamard(x) if "hadamard" in options else x
    if "hadamard" in options and format == "mxfp4":  # Under scale byte 0, so flushed.
        x[0, 3, :32], values[0, 3, :32] = 2.0**-124 * (np.arange(32) == 0), 0
    noise = None if seeds is None else oracle.noise(seeds, shape[-1])
    want = oracle.quantize(values, format, rule, None, noise, "square_blocks" in options)
    got = quantize(run, x, q, rule, seeds=seeds, **options)
    jax.tree.map(
        np.testing.assert_array_equal, got, quantize(None, x, q, rule, None, seeds, **options)
    )
    np.testing.assert_array_equal(got["q_scales"], want[1])
    np.testing.assert_array_equal(  # As values, since a transformed zero may have either sign.
        oracle.decode(
            got["q"], got["q_scales"], format, got.get("q_global", np.ones((1, 1)))[:, 0]
        ),
        oracle.decode(*want[:2], format, want[2]),
    )


@pytest.mark.parametrize(("format", "scope"), [("mxfp4", None), ("nvfp4", "row")])
def test_mse_finds_the_least_error_and_the_same_scales_as_xla(run, format, scope):
    x, q = awkward((2, 9, 1104), "bfloat16"), Operand(format, "plain", True, scope)
    got = quantize(run, x, q, "mse")
    for name, want in quantize(None, x, q, "mse").items():
        np.testing.assert_array_equal(got[name], want)

    def errors(data, scales, g):
        return np.nansum((oracle.decode(data, scales, format, g, 1104) - x.astype(float)) ** 2, -1)

    # The search measures errors in fixed point, so it may settle a near tie the other way.
    least = errors(*oracle.quantize(x, format, "mse", "row"))
    np.testing.assert_allclose(errors(got["q"], got["q_scales"], got.get("q_global")), least, 1e-3)


@pytest.mark.parametrize("target", [name for name in TARGETS if name.startswith("sm_")])
def test_compiles_for_every_nvidia_gpu(target):
    row, matrix = (Operand("nvfp4", "blocked", True, scope) for scope in ("row", "matrix"))
    generation = int(target[3:])
    gradients = {"stochastic": True, "transposed": True, "hadamard": True}
    for kernel, problem, count in [
        (QUANTIZE, Quantize(2, 3, 16384, "bfloat16", matrix, "nearest"), 3),
        (QUANTIZE, Quantize(1, 3, 64, "float16", Operand("fp8", "plain", True, "row"), None), 1),
        (QUANTIZE, Quantize(1, 8, 64, "bfloat16", Operand("mxfp4"), "rceil", **gradients), 1),
        (DEQUANTIZE, Dequantize(2, 3, 75, row, "float16"), 1),
    ]:
        plan = kernel.plan(problem, TARGETS[target], None)
        encode(plan, problem.inputs, problem.outputs)
        assert len(plan.steps) == count
        for step in plan.steps:
            ptx = step.binary.assembly
            assert step.dependent == ("griddepcontrol.wait" in ptx) == (generation >= 90)
            assert ".local" not in ptx
        if count == 3:
            assert ("e2m1x2" in ptx) == (generation >= 100)


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    row = oracle.random_dense(0, (1, 65536))[0]

    @jax.jit
    def last_row(row):
        x = jnp.zeros((2**16 + 1, 65536), row.dtype).at[-1:].set(row)
        return jax_fp4.quantize(x, "nvfp4").dequantize(row.dtype)[-1:]

    if jax.devices()[0].memory_stats()["bytes_limit"] < 32 << 30:
        pytest.skip("needs 32 GiB of GPU memory")
    want = oracle.quantized(row, "nvfp4")
    np.testing.assert_allclose(np.asarray(last_row(row), np.float64), want, rtol=2**-8)


@pytest.mark.parametrize(("dtype", "shapes"), [("bfloat16", SHAPES), ("float32", RAGGED)])
def test_fp8(run, dtype, shapes):
    for shape in shapes:
        x = awkward(shape, dtype)
        x[-1, -1] *= x.dtype.type(2**-115)
        got = quantize(run, x, Operand("fp8", "plain", True, "row"), None)
        codes, scale = oracle.quantize_fp8(x)
        np.testing.assert_array_equal(got["q_global"], scale)
        np.testing.assert_array_equal(got["q"], codes)
        got = quantize(run, x, Operand("fp8", "interleaved", True, "row"), None)
        padded = np.pad(codes, [(0, 0), (0, 0), (0, -shape[-1] % 128)])
        want = padded.reshape(-1, 4, 8, 4).swapaxes(1, 2).reshape(padded.shape)
        np.testing.assert_array_equal(got["q"], want)


@pytest.mark.parametrize(
    ("format", "layout", "scope", "dtype", "shapes"),
    [
        ("nvfp4", "plain", "row", "bfloat16", SHAPES),
        ("nvfp4", "blocked", "matrix", "float16", RAGGED),
        ("nvfp4", "blocked", "tensor", "float32", SHAPES[:4]),
        ("mxfp4", "plain", None, "float32", RAGGED),
        ("mxfp4", "aiter", None, "bfloat16", [(2, 259, 288), (3, 5, 72)]),
    ],
)
def test_dequantize(run, format, layout, scope, dtype, shapes):
    for shape in shapes:
        data, scales, g = oracle.random_parts(0, shape, format, scope)
        every = np.arange(min(256, scales.size))
        scales.flat[every] = 255 - every
        problem = Dequantize(*shape, Operand(format, layout, True, scope), dtype)
        inputs = dict(zip(("q", "q_scales"), oracle.tiled(data, scales, layout), strict=True))
        plan_for = lambda target, problem=problem: DEQUANTIZE.plan(problem, target, None)  # noqa: E731
        got = run(plan_for, problem, {**inputs, "q_global": g})["out"]

        elements = oracle.decode(data, np.full_like(scales, 127 if g is None else 0x38), format)
        factors = oracle.scale_values(scales, format)
        if g is not None:
            factors = (factors * g.reshape(g.shape + (1,) * (3 - g.ndim))).astype(np.float32)
        with np.errstate(over="ignore"):
            want = (elements * factors.repeat(oracle.BLOCK[format], -1)).astype(np.float32)
            want = want[..., : shape[-1]].astype(dtype)
        np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((3, 5, 36), (1, 257, 36)), ((1, 130, 7), (2, 1, 7))]
)
def test_one_launch_swizzles_both_operands(run, a_shape, b_shape):
    rng = np.random.default_rng(0)
    plain = {
        "a": rng.integers(1, 256, a_shape, np.uint8),
        "b": rng.integers(1, 256, b_shape, np.uint8),
    }
    want = {f"{name}_tiles": blocked(s) for name, s in plain.items()}
    problem = types.SimpleNamespace(
        inputs=tuple(Buffer(name, "uint8", s.shape) for name, s in plain.items()),
        outputs=tuple(Buffer(name, "uint8", s.shape) for name, s in want.items()),
    )
    parts = [Swizzle(Pointer(n), Pointer(f"{n}_tiles"), *s.shape[:2]) for n, s in plain.items()]
    got = run(lambda target: LaunchPlan(swizzle_steps(target, a_shape[-1], *parts)), problem, plain)
    for name, tiles in want.items():
        np.testing.assert_array_equal(got[name], tiles)
