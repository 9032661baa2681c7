"""Transposes, reshapes, look-ups, `stack` and `pad` agree with NumPy on the oracle's values."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle
from jax_fp4._arrays import array


def stored(shape, axis, global_rank=None, layout="plain", seed=0):
    """An array with any block axes, made without quantising, and its values."""
    axes = np.atleast_1d(axis)
    outer, k = tuple(np.delete(shape, axes)), int(np.prod(np.take(shape, axes)))
    format = "mxfp4" if global_rank is None else "nvfp4"
    data, scales, _ = oracle.random_parts(seed, (*outer, k), format)
    rng = np.random.default_rng(seed)
    g = None if global_rank is None else rng.uniform(1, 2, outer[:global_rank]).astype(np.float32)
    want = oracle.values(array.assemble(data, scales, g, format, shape, axis))
    w = array.assemble(*oracle.tiled(data, scales, layout), g, format, shape, axis, layout)
    return jax.device_put(w), want


def assert_values(w, want):
    np.testing.assert_array_equal(oracle.values(array.with_layout(w, "plain")), want, strict=True)


@pytest.mark.parametrize(
    ("given", "move", "axis"),
    [
        (((2, 32, 3), -2, 1), lambda w: w.transpose(), -2),
        (((2, 32, 3), -2, 2), lambda w: w.transpose((2, 0, -2)), -1),
        (((2, 3, 64, 5), -2, 1, "blocked"), lambda w: w.transpose(1, 2, 0, 3), -3),
        (((3, 2, 16, 5), (-3, -2), 1), lambda w: w.transpose(1, 0, 2, 3), (-4, -2)),
        (((2, 3, 16, 5), (-4, -2), 1), lambda w: w[:, np.array([2, 0]), :, 1:], (-4, -2)),
        (((2, 3, 16, 5), (-4, -2), 1), lambda w: w[:, 1], (-3, -2)),
        (((40, 6), -2, 1), lambda w: w.reshape(5, 8, 1, 2, -1), (-5, -4)),
        (((32, 3, 4), -3, 1), lambda w: w.reshape((32, 2, 6)), -3),
        (((2, 3, 32), -1, 1), lambda w: w.reshape(6, 32), -1),
        (((3, 64), -1, 1), lambda w: w.reshape(6, 32), -1),
        (((4, 32, 3), -2), lambda w: w.reshape(2, 64, 3), -2),
        (((64, 256), -2, 0, "blocked"), lambda w: w.reshape(64, 2, 128), -3),
        (((0, 2, 32), -1, 2), lambda w: w.reshape(0, 32), -1),
        (((32, 0, 3), -3, 0, "blocked"), lambda w: w.reshape(32, 0, 1, 3), -4),
        (((64, 48), -2, None, "aiter"), lambda w: w.reshape(64, 2, 24), -3),
    ],
)
def test_moves(given, move, axis):
    w, want = stored(*given)
    got = jax.jit(move)(w).block_until_ready()
    assert got.axis == axis
    assert_values(got, move(want))


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda w: w.transpose(0, 2, 1, 3), "reorder the axes"),
        (lambda w: w.transpose(0, 1), "each axis"),
        (lambda w: w.reshape(2, 16, 6), "cut the blocks"),
        (lambda w: w.reshape(64, 3), "different global scales"),
        (lambda w: w.at[0].get(mode="fill", fill_value=1), "NaN or 0"),
        (lambda w: jax_fp4.pad(w, 1), "cut the blocks"),
        (lambda w: jax_fp4.pad(w, -1), "not negative"),
        (lambda w: jax_fp4.stack([w, w[:1]]), "share a shape"),
        (lambda w: jax_fp4.stack([w], 5), "out of range"),
    ],
)
def test_refusals(move, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(move, stored((2, 2, 16, 3), (-3, -2), 1)[0])


@pytest.mark.parametrize("join", [lambda w: jax_fp4.stack([w]), lambda w: jax_fp4.pad(w, 0)])
def test_adapters_are_added_afterwards(join):
    adapted = jax_fp4.lora.Adapted(stored((32, 3), -2)[0], np.ones((32, 1)), np.ones((1, 3)))
    with pytest.raises(TypeError, match=r"before jax_fp4\.lora\.add"):
        join(adapted)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stack(axis):
    parts, values = zip(
        *(stored((2, 16, 3), (-3, -2), 0, seed=seed) for seed in (0, 1)), strict=True
    )
    assert_values(jax.jit(lambda: jax_fp4.stack(parts, axis))(), np.stack(values, axis))


def test_pad_hides_what_the_last_block_held():
    w, want = stored((2, 21, 3), -2, 2)
    w = dataclasses.replace(w, data=w.data.at[..., 10].add(0x70).at[..., 11:].set(0x77))
    widths = ((1, 0), (16, 27), (0, 2))
    assert_values(jax.jit(lambda w: jax_fp4.pad(w, widths))(w), np.pad(want, widths))


def test_leaves_on_the_host_are_indexed_there():
    w, want = stored((2, 32, 3), -2, 1)
    got = jax.device_get(w)[1, :, [2, 0]]
    assert isinstance(got.data, np.ndarray)
    assert_values(got, want[1, :, [2, 0]])


def test_lookups_out_of_range_are_filled():
    (w, want), ids = stored((3, 32), -1, 1), np.array([2, 3])
    for fill in None, 0:
        got = jax.jit(lambda w, fill=fill: w.at[ids].get(mode="fill", fill_value=fill))(w)
        assert_values(got, np.stack([want[2], np.full(32, np.nan if fill is None else 0.0)]))
        assert got.global_scale[1] == 1  # `from_parts` refuses 0 and NaN.


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("spec", [P(), P("model"), P(None, "model"), P(None, "data")])
def test_lookups_on_an_explicit_mesh(spec):
    (w, want), ids = stored((8, 32), -1, 1), np.array([[7, 1], [0, 4]])
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        w, placed = jax.device_put((w, ids), (jax_fp4.shardings(w, spec), P("data")))
        rows, asked = jax.jit(lambda w, i: (w[i], w.at[i].get(out_sharding=P(None, "model"))))(
            w, placed
        )
    assert (rows.data.sharding.spec[0], asked.data.sharding.spec[1]) == ("data", "model")
    assert_values(rows, want[ids])
    assert_values(asked, want[ids])
