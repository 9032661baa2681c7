import functools
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle
from jax_fp4._reference.quantize import reference
from jax_fp4._reference.rounding import divide
from jax_fp4_kernels.core.problem import Operand, Quantize

COLLECTIVES = re.compile(r"(all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(")


def hard_cases(dtype=np.float32):
    """`[3, 24, 75]`: ordinary rows, then ties, rule thresholds, zeros, NaN and Inf."""
    x = oracle.random_dense(0, (3, 24, 75), np.float32)[0]
    edges = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    x[:, 0] = np.resize([*edges, *-np.nextafter(edges, 0), *np.nextafter(edges[:-1], 9), 6], 75)
    for row, top in enumerate(np.float32([4, 6, 7]), 1):
        x[:, row] = x[:, row].clip(-3, 3)
        x[:, row, ::32] = np.nextafter(top, 0), top, np.nextafter(top, 9)
    x[:, 4], x[:, 5, :32] = 0, -0.0
    x[:, 6, 3], x[:, 7, 70], x[:, 7, 71] = np.nan, -np.inf, 1000
    sizes = [1, 2.0**-12, 32] if dtype == np.float16 else [1, 2.0**-80, 2.0**100]
    return (x * np.float32(sizes)[:, None, None]).astype(dtype)


def assert_parts(w, parts):
    for name, want in zip(("data", "scales", "global_scale"), parts, strict=True):
        np.testing.assert_array_equal(getattr(w, name), want, err_msg=name)


def test_division_is_correctly_rounded():
    a, b = np.random.default_rng(0).integers(1 << 23, 255 << 23, (2, 200_000), np.int32).view("f4")
    b[:1000] = a[:1000]
    got = jax.jit(lambda a, b: (divide(a, b), divide(a, 6)))(a, b)
    with np.errstate(over="ignore", under="ignore"):
        for quotient, want in zip(got, (a / b, a / np.float32(6)), strict=True):
            np.testing.assert_array_equal(quotient, np.where(want < 2.0**-126, 0, want))


@pytest.mark.parametrize(
    ("format", "rule", "global_scale", "dtype"),
    [
        ("mxfp4", None, None, np.float32),
        ("mxfp4", "rceil", None, np.float32),
        ("mxfp4", "even", None, np.float32),
        ("mxfp4", "floor", None, ml_dtypes.bfloat16),
        ("nvfp4", None, None, np.float32),
        ("nvfp4", "nearest", "row", np.float16),
        ("nvfp4", None, np.float32([3e-3, 7e-27, 1e29]), ml_dtypes.bfloat16),
    ],
)
def test_same_bits_as_the_recipe(format, rule, global_scale, dtype):
    x = hard_cases(dtype)
    w = jax_fp4.quantize(x, format, scale_rule=rule, global_scale=global_scale)
    assert w.shape == x.shape
    assert_parts(w, oracle.quantize(x, format, rule, global_scale))


def test_rceil_at_the_smallest_scale():
    x = hard_cases()
    x[0, :3, :32] = np.int32([[0x01400000], [0x01400001], [0x01400002]]).view(np.float32)
    assert jax_fp4.quantize(x, "mxfp4", scale_rule="rceil").scales[0, :3, 0].tolist() == [0, 0, 1]


def test_a_tiny_matrix_does_not_overflow_the_reciprocal():
    x = oracle.random_dense(0, (3, 24, 75), np.float32)[0] * np.float32(2.0**-116)
    w = jax_fp4.quantize(x, "nvfp4")
    assert np.linalg.norm(oracle.values(w) - x) < 0.12 * np.linalg.norm(x.astype(np.float64))


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_mse_finds_the_least_error(format):
    x = oracle.random_dense(0, (64, 256), np.float32)[0]

    def error(values):
        return np.square(values - x).reshape(-1, oracle.BLOCK[format]).sum(-1)

    got = error(oracle.values(jax_fp4.quantize(x, format, scale_rule="mse")))
    best = error(oracle.quantized(x, format, "mse"))
    assert best.sum() < 0.97 * error(oracle.quantized(x, format)).sum()
    # Errors are compared in steps of 2^-10, so a near tie may go either way.
    np.testing.assert_allclose(got, best, rtol=1e-2)
    np.testing.assert_allclose(got.sum(), best.sum(), rtol=1e-4)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_stochastic_rounding_is_unbiased(format):
    row = oracle.random_dense(0, (40,), np.float32)[0]
    quantize = functools.partial(jax_fp4.quantize, np.tile(row, (4096, 1)), format)
    first, again, other = (oracle.values(quantize(key=jax.random.key(i))) for i in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first != other).mean() > 0.1
    assert all(len(set(column)) <= 2 for column in first.T)
    step = np.ptp(first, axis=0)
    assert np.all(np.abs(first.mean(0) - row) <= 5 * step / 128 + 1e-3 * np.abs(row).max())


@pytest.mark.parametrize(("format", "rule"), [("mxfp4", "even"), ("nvfp4", "mse")])
def test_square_blocks_have_the_same_values_along_either_axis(format, rule):
    w = oracle.random_dense(0, (2, 75, 40), np.float32)[0]
    quantize = functools.partial(jax_fp4.quantize, format=format, scale_rule=rule)
    want = oracle.decode(
        *(p := oracle.quantize(w, format, rule, square=True))[:2], format, p[2], 40
    )
    np.testing.assert_array_equal(oracle.values(quantize(w, square_blocks=True)), want)
    heads = quantize(w.reshape(2, 75, 5, 8), axis=1, square_blocks=True)
    np.testing.assert_array_equal(oracle.values(heads).reshape(w.shape), want)
    vectors = jax.vmap(functools.partial(quantize, square_blocks=True))(w[0])
    np.testing.assert_array_equal(vectors.scales, jax.vmap(quantize)(w[0]).scales)


@pytest.mark.parametrize("spec", [("x", None), (None, "x")])
def test_shards_draw_the_same_bits_and_keep_squares_whole(spec):
    w = oracle.random_dense(0, (64, 48), np.float32)[0]
    key = jax.random.key(0)
    quantize = jax.jit(lambda w: jax_fp4.quantize(w, "nvfp4", axis=0, key=key, square_blocks=True))
    want = oracle.values(quantize(w))
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        got = quantize(jax.device_put(w, jax.P(*spec)))
    np.testing.assert_array_equal(oracle.values(got), want)


def test_reference_serves_fp8_and_tiled_results():
    x = hard_cases()
    fp8 = Quantize(*x.shape, "float32", Operand("fp8", "plain", True, "row"), None)
    got = jax.jit(functools.partial(reference, fp8))({"x": x})
    jax.tree.map(np.testing.assert_array_equal, (got["q"], got["q_global"]), oracle.quantize_fp8(x))

    seeds = np.random.default_rng(0).integers(-(2**31), 2**31, x.shape[:2], np.int32)
    q = Operand("nvfp4", "blocked", True, "matrix")
    tiled = Quantize(*x.shape, "float32", q, "nearest", stochastic=True)
    got = jax.jit(functools.partial(reference, tiled))({"x": x, "seeds": seeds})
    data, scales, _ = oracle.quantize(x, "nvfp4", noise=oracle.noise(seeds, x.shape[-1]))
    scales = oracle.tiled(data, scales, "blocked")[1]
    np.testing.assert_array_equal(got["q"], data)
    np.testing.assert_array_equal(got["q_scales"], np.where(scales == 255, 0, scales))


@pytest.mark.parametrize(
    ("shape", "axis", "matrices"),
    [
        ((20,), 0, ()),
        ((2, 3, 7, 2, 4), (1, 2), (2,)),
        ((4, 3, 7), (1, 2), ()),
    ],
)
def test_any_block_axis(shape, axis, matrices):
    x = oracle.random_dense(0, shape, np.float32)[0]
    w = jax_fp4.quantize(x, "nvfp4", axis=axis)
    assert (w.shape, w.global_scale.shape) == (shape, matrices)
    axes = np.atleast_1d(axis)
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    want = oracle.quantized(moved.reshape(*matrices, -1, np.take(shape, axes).prod()), "nvfp4")
    want = np.moveaxis(want.reshape(moved.shape), range(-len(axes), 0), axes)
    np.testing.assert_allclose(w.dequantize(), want, rtol=2e-7)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 3, 5)])
def test_empty_arrays(shape):
    assert jax_fp4.quantize(np.zeros(shape, np.float32), "nvfp4").dequantize().shape == shape


def test_vmap_and_scan_treat_each_matrix_alone():
    x = hard_cases()
    want = oracle.quantize(x, "nvfp4")
    w = jax.jit(jax.vmap(lambda x: jax_fp4.quantize(x, "nvfp4"), 2))(np.moveaxis(x, 0, 2))
    assert_parts(w, want)
    for each in jax.vmap(lambda w: w.dequantize())(w), jax.lax.map(lambda w: w.dequantize(), w):
        np.testing.assert_allclose(each, oracle.decode(*want[:2], "nvfp4", want[2], 75), rtol=2e-7)

    g = np.float32([0.01, 0.02])
    w = jax.jit(jax.vmap(lambda g: jax_fp4.quantize(x[0], "nvfp4", global_scale=g)))(g)
    assert_parts(w, oracle.quantize(x[[0, 0]], "nvfp4", None, g))


def test_x64_mode_changes_nothing():
    x = hard_cases()[0]
    with jax.enable_x64(True):
        w = jax_fp4.quantize(x, "nvfp4", global_scale=0.01)
        assert w.dequantize().dtype == np.float32
    assert_parts(w, oracle.quantize(x, "nvfp4", None, 0.01))


def test_differentiation_is_refused_unless_stopped():
    def loss(x, stop):
        return (x * jax_fp4.quantize(stop(x), "mxfp4").dequantize()).sum()

    x = np.full(32, 3, np.float32)
    with pytest.raises(TypeError, match=r"quantize_a.*stop_gradient"):
        jax.grad(jax.jit(loss, static_argnums=1))(x, lambda x: x)
    np.testing.assert_array_equal(
        jax.jit(jax.grad(loss), static_argnums=1)(x, jax.lax.stop_gradient), x
    )


def cpu_mesh(axis_type):
    if len(jax.devices("cpu")) < 4:
        pytest.skip("needs four devices")
    return jax.make_mesh((2, 2), ("n", "k"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])


@pytest.mark.parametrize(
    ("format", "moves", "axis_type"),
    [
        ("mxfp4", [], AxisType.Auto),
        ("nvfp4", ["all-reduce"], AxisType.Auto),
        ("nvfp4", ["all-reduce"], AxisType.Explicit),
    ],
)
def test_shards_exchange_only_their_maximum(format, moves, axis_type):
    x, mesh = oracle.random_dense(0, (128, 6))[0], cpu_mesh(axis_type)
    placed = jax.device_put(x, NamedSharding(mesh, P("k", "n")))

    def round_trip(x):
        w = jax_fp4.quantize(x, format, axis=0)
        return w, w.dequantize()

    compiled = jax.jit(round_trip).lower(placed).compile()
    w, values = compiled(placed)
    assert COLLECTIVES.findall(compiled.as_text()) == moves
    assert (w.data.sharding.spec, values.sharding.spec) == (P("n", "k"), P("k", "n"))
    assert_parts(w, oracle.quantize(x.T, format))
    np.testing.assert_allclose(values, oracle.values(w), rtol=2e-7)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_shard_boundary_inside_a_block(axis_type):
    x = oracle.random_dense(0, (6, 96))[0]
    placed = jax.device_put(x, NamedSharding(cpu_mesh(axis_type), P("n", "k")))
    assert_parts(jax_fp4.quantize(placed, "mxfp4"), oracle.quantize(x, "mxfp4"))


def test_a_cut_along_an_inner_block_axis_is_gathered():
    x = oracle.random_dense(0, (4, 64), np.float32)[0]
    placed = jax.device_put(
        x.reshape(4, 2, 32), NamedSharding(cpu_mesh(AxisType.Explicit), P("n", None, "k"))
    )
    assert_parts(jax_fp4.quantize(placed, "mxfp4", axis=(1, 2)), oracle.quantize(x, "mxfp4"))


def test_shard_map_keeps_varying_axes():
    def round_trip(out_specs):
        return jax.shard_map(
            lambda x: jax_fp4.quantize(x, "mxfp4").dequantize(),
            mesh=cpu_mesh(AxisType.Auto),
            in_specs=P("n", "k"),
            out_specs=out_specs,
        )

    x = oracle.random_dense(0, (6, 64))[0]
    np.testing.assert_array_equal(jax.jit(round_trip(P("n", "k")))(x), oracle.quantized(x, "mxfp4"))
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(round_trip(P("n")), x)


def test_a_quantizer_is_a_pytree():
    options = jax_fp4.Quantizer("nvfp4", scale_rule="mse", global_scale=0.5)
    assert jax.tree.leaves(options) == [0.5]
    by_row = jax.jit(lambda q: q)(
        jax_fp4.Quantizer("nvfp4", global_scale="row", key=jax.random.key(0))
    )
    assert (by_row.format, by_row.global_scale, by_row.key.shape) == ("nvfp4", "row", ())
    with pytest.raises(ValueError, match="'fp8' takes no"):
        jax_fp4.Quantizer("fp8", scale_rule="mse")


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp8", {}, "'mxfp4' or 'nvfp4'; got 'fp8'"),
        ("nvfp4", {"scale_rule": "floor"}, r"\('nearest', 'mse'\); got 'floor'"),
        ("mxfp4", {"global_scale": "row"}, "only to 'nvfp4'"),
        ("nvfp4", {"global_scale": "rows"}, "None, 'row' or a value"),
        ("nvfp4", {"global_scale": -1.0}, "positive and finite"),
        ("nvfp4", {"global_scale": 1e39}, "positive and finite"),
        ("nvfp4", {"global_scale": np.float32([1, np.nan])}, "got nan"),
        ("nvfp4", {"global_scale": np.ones(32)}, r"shape \(\) or \(2,\)"),
        ("mxfp4", {"axis": 2}, "axis=2"),
        ("mxfp4", {"axis": (1, 0)}, "adjacent"),
        ("mxfp4", {"axis": None}, "axis=None"),
        ("nvfp4", {"square_blocks": True, "global_scale": "row"}, "each matrix"),
        ("nvfp4", {"square_blocks": 16}, "True or False"),
        ("mxfp4", {"key": 0}, "jax.random.key"),
        ("mxfp4", {"key": np.zeros(2, np.uint32), "scale_rule": "floor"}, "can clip"),
        ("nvfp4", {"key": np.zeros(2, np.uint32), "scale_rule": "mse"}, "can clip"),
        ("mxfp4", {"x": np.ones((2, 32), np.int32)}, "got int32"),
        ("mxfp4", {"x": {"w": np.ones((2, 32))}}, "got dict.*quantize_tree"),
        ("mxfp4", {"x": None}, "`x` must be an array; got NoneType"),
    ],
)
def test_mistakes_are_named(format, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_fp4.quantize(**{"x": np.ones((2, 32), np.float32), "format": format, **options})
