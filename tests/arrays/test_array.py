import dataclasses
import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4 import FP4Array, layouts
from jax_fp4._arrays import array, pytrees

ZEROS = np.zeros((4, 32), np.uint8), np.zeros((4, 2), np.uint8)


def stored(seed, shape, axis, global_rank):
    """A plain NVFP4 array with any block axis, made without quantising, and its values."""
    axes = np.atleast_1d(axis)
    outer = tuple(np.delete(shape, axes))
    k = int(np.prod(np.take(shape, axes)))
    data, scales, _ = oracle.random_parts(seed, (*outer, k), "nvfp4")
    g = np.random.default_rng(seed).uniform(1, 2, outer[:global_rank]).astype(np.float32)
    w = array.assemble(data, scales, g, "nvfp4", shape, axis)
    values = oracle.decode(data, scales, "nvfp4", g, k).reshape(*outer, *np.take(shape, axes))
    return w, np.moveaxis(values, range(-len(axes), 0), axes)


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_code_and_scale_decodes(format):
    data = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(512 // oracle.BLOCK[format], 1)
    with np.errstate(over="ignore"):
        want = oracle.decode(data, scales, format).astype(np.float32)
    got = np.asarray(FP4Array.from_parts(data, scales, format).dequantize())
    normal = slice(2 if format == "mxfp4" else 0, None)  # The rest may flush to zero.
    np.testing.assert_array_equal(got[normal], want[normal])
    np.testing.assert_allclose(got[:2], want[:2], rtol=0, atol=2.0**-124)


@pytest.mark.parametrize(
    ("format", "layout", "covers", "dtype"),
    [
        ("nvfp4", "plain", "tensor", jnp.float16),
        ("nvfp4", "blocked", "row", jnp.float32),
        ("nvfp4", "blocked", "matrix", jnp.bfloat16),
        ("mxfp4", "aiter", None, jnp.float32),
    ],
)
def test_dequantize_ignores_padding(format, layout, covers, dtype):
    w, values = oracle.random_fp4(0, (2, 131, 275), format, covers, layout)
    got = w.mT.dequantize(dtype)
    assert got.dtype == dtype
    np.testing.assert_allclose(
        np.asarray(got, np.float64), values.mT, rtol=float(jnp.finfo(dtype).eps), atol=2.0**-25
    )


def test_layouts_follow_their_offset_formulas():
    data, scales, _ = oracle.random_parts(0, (2, 144, 320), "mxfp4")
    blocked = oracle.tiled(data, scales, "blocked")[1].reshape(2, -1)
    shuffled_data, shuffled = oracle.tiled(data, scales, "aiter")
    shuffled_data, shuffled = shuffled_data.reshape(data.shape), shuffled.reshape(2, 256, 16)
    pairs = jax.jit(
        lambda: [
            (layouts.to_blocked(scales), np.where(blocked == 255, 0, blocked)),
            (layouts.from_blocked(blocked, scales.shape), scales),
            (layouts.shuffle_scales(scales), np.where(shuffled == 255, 127, shuffled)),
            (layouts.unshuffle_scales(shuffled, scales.shape), scales),
            (layouts.shuffle_weights(data), shuffled_data),
            (layouts.unshuffle_weights(shuffled_data), data),
        ]
    )()
    for got, want in pairs:
        np.testing.assert_array_equal(got, want, strict=True)
    as_floats = jax.eval_shape(layouts.to_blocked, scales.view(ml_dtypes.float8_e8m0fnu))
    assert as_floats.dtype == jnp.float8_e8m0fnu


def test_from_parts_takes_every_form_of_tiled_scales():
    data, scales, _ = oracle.random_parts(0, (2, 144, 320), "mxfp4")
    tiles = oracle.tiled(data, scales, "blocked")[1]
    view = tiles.reshape(2, 2, 3, 32, 4, 4).transpose(3, 4, 1, 5, 2, 0)
    for given in tiles.ravel(), tiles.reshape(2, 256, 12), view:
        w = FP4Array.from_parts(data, given, "mxfp4", layout="blocked")
        assert w.shape == (2, 144, 320)
        np.testing.assert_array_equal(w.scales, tiles)
    leaves = oracle.tiled(data, scales, "aiter")
    flat = leaves[0].reshape(data.shape), leaves[1].reshape(2, 256, 16)
    w = FP4Array.from_parts(*flat, "mxfp4", layout="aiter")
    assert w.shape == (2, 144, 320)
    jax.tree.map(np.testing.assert_array_equal, (w.data, w.scales), leaves)


def test_from_parts_takes_float4_and_float8():
    data, scales, _ = oracle.random_parts(0, (3, 21), "nvfp4")
    elements = oracle.decode(data, np.full_like(scales, 0x38), "nvfp4", k=21)
    w = FP4Array.from_parts(
        elements.astype(ml_dtypes.float4_e2m1fn),
        jnp.asarray(scales.view(ml_dtypes.float8_e4m3fn)),
        "nvfp4",
        global_scale=[0.5],
    )
    assert (w.shape, w.global_scale.shape) == ((3, 21), ())
    np.testing.assert_array_equal(oracle.values(w), oracle.decode(data, scales, "nvfp4", 0.5, 21))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((*ZEROS, "int4"), {}, "'mxfp4' or 'nvfp4'; got 'int4'"),
        ((*ZEROS, "nvfp4"), {}, r"`scales` must have shape \(4, 4\)"),
        ((ZEROS[0].astype(np.int8), ZEROS[1], "mxfp4"), {}, "`data` .* got int8"),
        ((ZEROS[0], ZEROS[1].view(ml_dtypes.float8_e4m3fn), "mxfp4"), {}, "`scales` .* got float8"),
        ((*ZEROS, "mxfp4"), {"layout": "tiled"}, "`layout`"),
        ((*ZEROS, "mxfp4"), {"layout": "blocked"}, r"`scales` .* shape \(512,\)"),
        ((*ZEROS, "mxfp4"), {"layout": "aiter"}, "multiple of 16 rows"),
        ((*ZEROS, "nvfp4"), {"layout": "aiter"}, "only 'mxfp4'"),
        ((*ZEROS, "mxfp4"), {"global_scale": 2.0}, "only to 'nvfp4'"),
        ((ZEROS[0][:, :16], ZEROS[1], "nvfp4"), {"global_scale": np.ones(3)}, r"\(\) or \(4,\)"),
        ((ZEROS[0][:, :16], ZEROS[1], "nvfp4"), {"global_scale": 0.0}, "positive and finite"),
    ],
)
def test_from_parts_names_the_mistake(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FP4Array.from_parts(*arguments, **options)


def test_transposing_copies_nothing():
    w, _ = oracle.random_fp4(0, (5, 40), "nvfp4")
    assert (w.T.shape, w.T.axis, w.T.T.axis) == ((40, 5), -2, -1)
    assert w.T.data is w.data
    assert w.nbytes == 5 * 24 + 5 * 3 + 4
    assert repr(w.T) == "FP4Array(nvfp4[40, 5], axis=-2)"
    with pytest.raises(ValueError, match="mT"):
        _ = oracle.random_fp4(0, (2, 5, 40), "nvfp4")[0].T


IDS = np.array([[2, 0], [1, 1]])


@pytest.mark.parametrize("global_rank", [0, 1, 2])
@pytest.mark.parametrize(
    ("shape", "axis", "keys"),
    [
        (
            (3, 4, 5, 20),
            -1,
            [1, IDS, np.s_[:, IDS], np.s_[1, :, IDS], np.s_[None, ::2, ..., 1:, :]],
        ),
        ((3, 20, 4, 5), -3, [np.s_[..., 1], np.s_[IDS, :, IDS], np.s_[1, :, :, [0, 2]]]),
        ((3, 2, 10, 4, 5), (-4, -3), [-1, np.s_[..., IDS, 1], np.s_[..., None]]),
    ],
)
def test_indexing_follows_numpy(shape, axis, keys, global_rank):
    w, values = stored(0, shape, axis, global_rank)
    results = jax.jit(lambda w: [w[key] for key in keys])(w)
    for key, got in zip(keys, results, strict=True):
        np.testing.assert_array_equal(
            oracle.values(got), values[key], strict=True, err_msg=str(key)
        )


def test_a_numpy_integer_is_an_axis():
    w, values = oracle.random_fp4(0, (32,), "mxfp4")
    np.testing.assert_array_equal(oracle.values(w.transpose(np.int64(0))), values)


def test_a_new_batch_axis_can_be_scanned():
    assert jax.eval_shape(lambda w: w[None], stored(0, (32, 4), -2, 0)[0]).global_scale.shape == (
        1,
    )


@pytest.mark.parametrize("shape", [(64, 8), (64, 3, 8)])
def test_scanning_the_block_axis_says_how_to_mend_it(shape):
    w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones(shape), "mxfp4", axis=0))
    with pytest.raises(ValueError, match=r"scan .* w\.transpose"):
        jax.eval_shape(lambda w: jax.lax.map(FP4Array.dequantize, w), w)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(("in_axis", "out_axis"), [(0, 2), (2, 0), (-1, 1)])
def test_vmap_counts_the_axes_of_the_dense_array(format, in_axis, out_axis):
    w, values = oracle.random_fp4(0, (32, 32, 32), format, layout="blocked")
    each, same = jax.vmap(lambda w: (w.dequantize(), w), in_axis, out_axis)(w.mT)
    want = np.moveaxis(values.mT, in_axis, out_axis)
    np.testing.assert_allclose(each, want, 1e-6)
    np.testing.assert_array_equal(oracle.values(same), want)
    with pytest.raises(ValueError, match="but the block axis"):
        jax.vmap(FP4Array.dequantize, 1)(w.mT)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_vmap_along_an_explicit_mesh_axis():
    (w, values), x = oracle.random_fp4(0, (2, 8, 32), "nvfp4"), np.ones((2, 32), np.float32)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices()[:2])):
        stack, rows = jax.device_put((w, x), (jax_fp4.shardings(w, jax.P("x")), jax.P("x")))
        mapped = jax.jit(jax.vmap(jax_fp4.matmul))(stack, rows)
        shared = jax.jit(jax.vmap(jax_fp4.matmul, (None, 0)))(w[0], rows)
    oracle.assert_product(mapped, values, np.ones(32), 1e-3)
    oracle.assert_product(shared, values[[0, 0]], np.ones(32), 1e-3)


def test_weight_decay_cannot_touch_the_packed_bytes():
    w = oracle.random_fp4(0, (8, 32), "mxfp4")[0]
    with pytest.raises(TypeError, match=r"weight decay .* jax_fp4\.partition"):
        jax.tree.map(lambda leaf: 0.01 * leaf, {"w": w})
    assert jax.tree.map(lambda leaf: leaf.mean(), w).data > 0


@pytest.mark.parametrize(("format", "layout"), [("mxfp4", "aiter"), ("nvfp4", "plain")])
def test_to_parts_gives_the_types_of_jax(format, layout):
    w, values = oracle.random_fp4(0, (2, 8, 72), format, layout=layout)
    elements, scales, global_scale = w.mT.to_parts()
    factor = 1 if global_scale is None else np.float64(global_scale)[:, None, None]
    by_element = np.float64(scales).repeat(16 if format == "nvfp4" else 32, -1)[..., :72]
    np.testing.assert_allclose(np.float64(elements) * by_element * factor, values, 1e-6)
    again = FP4Array.from_parts(elements, scales, format, global_scale=global_scale)
    np.testing.assert_array_equal(oracle.values(again), values)


def test_indexing_a_tiled_array():
    w, values = oracle.random_fp4(0, (2, 40, 96), "mxfp4", layout="aiter")
    matrix, rows = jax.jit(lambda w, ids: (w[1].dequantize(), w[1, ids]))(w, IDS)
    np.testing.assert_array_equal(matrix, values[1])
    np.testing.assert_array_equal(oracle.values(rows), values[1, IDS])
    assert [layer.layout for layer in jax.eval_shape(list, w)] == ["aiter", "aiter"]


@pytest.mark.parametrize("key", [0, np.s_[:16], np.s_[:, 0, 0], np.s_[:, np.ones(4, bool)]])
def test_indices_that_are_refused(key):
    with pytest.raises(IndexError, match="FP4Array"):
        FP4Array.from_parts(*ZEROS, "mxfp4").T[key]


@pytest.mark.parametrize(
    ("shape", "layout", "cut"),
    [
        ((4, 60), "plain", np.s_[:, :]),  # Half of a padded K.
        ((200, 128), "blocked", np.s_[:]),  # A shard of 100 rows would look like one whole tile.
        ((256, 256), "aiter", np.s_[:]),
    ],
)
def test_leaves_cut_through_padding_or_tiles_are_refused(shape, layout, cut):
    w, _ = oracle.random_fp4(0, shape, "mxfp4", layout=layout)
    half = jax.tree.map(lambda leaf: np.split(np.asarray(leaf), 2, np.size(cut) - 1)[0], w)
    with pytest.raises(ValueError, match="multiples of"):
        half.dequantize()


def test_other_bad_leaves_are_refused_at_use():
    w = jax.tree.map(np.asarray, oracle.random_fp4(0, (4, 32), "nvfp4")[0])
    for bad, message in [
        (jax.tree.map(lambda x: x.astype(np.int32), w), "`data` must be .* uint8; got int32"),
        (jax.tree.map(lambda x: "frozen", w), "got str"),
        (dataclasses.replace(w, global_scale=np.ones(3, np.float32)), "prefix"),
        (jax.grad(lambda w: 0.0, allow_int=True)(w), "no gradient"),
        (jax.tree.map(lambda x: x[0] if x.ndim else x, w.T), "batch axis"),
    ]:
        assert repr(bad).startswith("FP4Array(nvfp4")
        with pytest.raises((TypeError, ValueError), match=message):
            bad.dequantize()


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        jnp.asarray,
        lambda w: w * 2,
        lambda w: np.ones(1) + w,
        lambda w: jnp.ones(1) - w,
        lambda w: w.astype(jnp.float32),
        lambda w: w.sum(),
    ],
)
def test_use_as_a_dense_array_says_what_to_do(use):
    with pytest.raises((TypeError, AttributeError), match="dequantize"):
        use(FP4Array.from_parts(*ZEROS, "mxfp4"))


def test_numpy_on_either_side():
    (x, xv), (w, wv) = (
        oracle.random_dense(0, (3, 64), np.float32),
        oracle.random_fp4(1, (3, 64), "nvfp4"),
    )
    oracle.assert_product(x @ w.T, xv, wv.T, 1e-3)
    oracle.assert_product(w @ x.T, wv, xv.T, 1e-3)


def test_static_fields_survive_pickle_and_export():
    pytest.importorskip("flatbuffers")
    w, _ = stored(0, (3, 2, 10, 4), (-3, -2), 1)
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(w)]
    assert names == [".data:nvfp4,plain,axis=-3-2,k=20,inner=10", ".scales", ".global_scale"]
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda w: w))(w).serialize())
    for back in pickle.loads(pickle.dumps(w)), exported.call(w):
        assert jax.tree.structure(back) == jax.tree.structure(w)
    with pytest.raises(ValueError, match="Upgrade"):
        pytrees._deserialize("jax_fp4.FP4Array", [1], b"[2]")


@pytest.mark.parametrize(
    ("format", "target", "layout"),
    [
        ("nvfp4", "sm_100", "blocked"),
        ("mxfp4", "gfx950", "aiter"),
        ("nvfp4", "gfx950", "plain"),
        ("mxfp4", "sm_90", "plain"),
    ],
)
def test_prepare_changes_only_the_layout(format, target, layout):
    w, values = oracle.random_fp4(0, (2, 37, 75), format)
    ready = jax_fp4.prepare(w.mT, target=target)
    assert (ready.layout, ready.shape) == (layout, (2, 75, 37))
    np.testing.assert_array_equal(oracle.values(jax_fp4.prepare(ready, target="cpu")), values.mT)


@pytest.mark.parametrize(("rows", "kept"), [(256, "n"), (200, None)])
def test_prepare_keeps_shards_of_whole_tiles(rows, kept):
    devices = jax.devices("cpu")[:2]
    if len(devices) < 2:
        pytest.skip("needs two devices")
    mesh = jax.make_mesh((2,), ("n",), (jax.sharding.AxisType.Explicit,), devices=devices)
    w, values = oracle.random_fp4(0, (rows, 128), "mxfp4")
    ready = jax_fp4.prepare(jax.device_put(w, jax.NamedSharding(mesh, jax.P("n"))), target="sm_120")
    assert (ready.layout, jax.typeof(ready.scales).sharding.spec[0]) == ("blocked", kept)
    np.testing.assert_array_equal(ready.dequantize(), values)


def test_prepare_leaves_plain_what_tiles_cannot_hold():
    for shape, axis in [((32,), -1), ((32, 4, 8), -3)]:
        assert jax_fp4.prepare(stored(0, shape, axis, 0)[0], target="sm_100").layout == "plain"
    with pytest.raises(ValueError, match="sm_90"):
        jax_fp4.prepare(stored(0, (32,), -1, 0)[0], target="h100")


@pytest.mark.parametrize("axis", [0, -1])
def test_concatenate_keeps_every_value(axis):
    arrays, values = zip(*(stored(i, (2, 3, 7, 4, 5), (-4, -3), i) for i in range(3)), strict=True)
    joined = jax.jit(jax_fp4.concatenate, static_argnums=1)(arrays, axis)
    np.testing.assert_array_equal(oracle.values(joined), np.concatenate(values, axis))


def test_concatenate_repacks_partial_tiles():
    a, av = oracle.random_fp4(0, (5, 48), "nvfp4", None, "blocked")
    b, bv = oracle.random_fp4(1, (130, 48), "nvfp4", "row", "blocked")
    joined = jax.jit(jax_fp4.concatenate)([a, b])
    assert joined.layout == "blocked"
    np.testing.assert_allclose(joined.dequantize(), np.concatenate([av, bv]), rtol=2e-7)


def test_concatenate_names_the_mistake():
    mx, nv, short = (
        oracle.random_fp4(0, (4, k), format)[0]
        for format, k in [("mxfp4", 64), ("nvfp4", 64), ("mxfp4", 60)]
    )
    for arrays, axis, message in [
        ([mx, nv], 0, "share a format"),
        ([mx, mx.T], 0, "a block axis"),
        ([mx, mx], 1, "is the block axis"),
        ([mx, mx], 2, "out of range"),
        ([mx, short], 0, "differ only along"),
        ([mx, np.ones((4, 64))], 0, "ndarray"),
        ([], 0, "one or more"),
        (mx, 0, "must be a sequence"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jax_fp4.concatenate(arrays, axis)
