import errno
import importlib
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4._checkpoints import safetensors_file, saved

VERSION_1 = Path(__file__).with_name("version1.safetensors")


@pytest.mark.parametrize(
    "format,layout,global_scale",
    [
        ("mxfp4", "plain", None),
        ("mxfp4", "aiter", None),
        ("nvfp4", "plain", None),
        ("nvfp4", "plain", "row"),
        ("nvfp4", "blocked", "matrix"),
    ],
)
def test_any_layout_comes_back_plain(tmp_path, format, layout, global_scale):
    w, values = oracle.random_fp4(0, (2, 20, 75), format, global_scale, layout)
    jax_fp4.save(tmp_path / "f.safetensors", {"w": w.mT})
    back = jax_fp4.load(tmp_path / "f.safetensors")["w"]
    assert (back.format, back.layout, back.axis) == (format, "plain", -2)
    np.testing.assert_array_equal(oracle.values(back), values.mT)


@pytest.mark.parametrize("shape,axis", [((3, 6, 5), (0, 1)), ((40,), 0), ((0, 32), 1)])
def test_shapes_and_axes_survive(tmp_path, shape, axis):
    w = jax_fp4.quantize(oracle.random_dense(0, shape)[0], "mxfp4", axis=axis)
    jax_fp4.save(tmp_path / "f", {"w": w})
    back = jax_fp4.load(tmp_path / "f")["w"]
    assert jax.tree.structure(back) == jax.tree.structure(w)
    np.testing.assert_array_equal(oracle.values(back), oracle.values(w))


def test_a_nested_tree_comes_back_through_assign(tmp_path):
    w, values = oracle.random_fp4(0, (8, 32), "nvfp4")
    tree = {"layers": [{"mlp/~/up": w, "bias": jnp.arange(8.0), "absent": None}]}
    jax_fp4.save(tmp_path / "f", tree)
    (layer,) = jax_fp4.assign(jax.eval_shape(lambda: tree), jax_fp4.load(tmp_path / "f"))["layers"]
    np.testing.assert_array_equal(oracle.values(layer["mlp/~/up"]), values)
    assert layer["bias"].tolist() == list(range(8))


@pytest.mark.parametrize("swapped", [False, True])
def test_an_nnx_model_comes_back_through_assign(tmp_path, swapped):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def built(seed):
        rngs = nnx.Rngs(seed)
        twice = nnx.Linear(32, 32, bias_init=nnx.initializers.normal(1), rngs=rngs)
        return nnx.Sequential(twice, nnx.Dropout(0.5, deterministic=True, rngs=rngs), twice)

    model, x = built(0), jnp.ones((2, 32))
    if swapped:
        model = importlib.import_module("jax_fp4.nnx").quantize_model(model, "nvfp4")
    jax_fp4.save(tmp_path / "f", model)
    arrays = jax_fp4.load(tmp_path / "f")
    assert sorted(arrays) == ["layers.0.bias", "layers.0.kernel"]
    np.testing.assert_array_equal(jax_fp4.assign(built(1), arrays)(x), model(x))


@pytest.mark.parametrize("pytree", [True, False])
def test_every_array_of_an_nnx_model_comes_back(tmp_path, pytree):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module, pytree=pytree):
        def __init__(self, fill):
            self.heads, self.dtype = 4, np.dtype("float32")
            self.gain, self.cache = nnx.Param(np.float32([fill])), nnx.Cache(np.float32([fill]))
            self.tables = nnx.data([np.float32([fill])])

    jax_fp4.save(tmp_path / "f", Model(1))
    for ignore, cache in (None, 1), ("cache", 2):
        model = jax_fp4.assign(Model(2), jax_fp4.load(tmp_path / "f"), ignore=ignore)
        assert [model.gain[0], model.tables[0][0], model.cache[0]] == [1, 1, cache]
    model.step = nnx.Variable(3)  # This is state, which must not be dropped like a setting.
    with pytest.raises(TypeError, match=r"'step'.* got int"):
        jax_fp4.save(tmp_path / "f", model)


def test_an_equinox_models_functions_and_settings_are_left_out(tmp_path):
    eqx = pytest.importorskip("equinox")
    model, other = (
        [eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(seed)), eqx.nn.Dropout()] for seed in (0, 1)
    )
    with pytest.raises(TypeError, match=r"'2'.* got int"):
        jax_fp4.save(tmp_path / "f", [*model, 3])
    jax_fp4.save(tmp_path / "f", model)
    assert eqx.tree_equal(jax_fp4.assign(other, jax_fp4.load(tmp_path / "f")), model)


def test_dense_arrays_of_every_dtype_and_shape(tmp_path):
    arrays = {
        name: np.array([[1, 2, 4], [8, 1, 2]]).astype(dtype).T
        for name, dtype in safetensors_file.DTYPES.items()
    }
    arrays |= {"scalar": np.float32(3), "empty": np.ones((0, 2), np.int8), "é/1": jnp.ones(())}
    jax_fp4.save(tmp_path / "f", arrays)
    with jax.enable_x64():
        back = jax_fp4.load(tmp_path / "f")
    assert set(back) == set(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.asarray(back[name]), np.asarray(array), strict=True)


def test_the_safetensors_package_reads_it(tmp_path):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    w, values = oracle.random_fp4(0, (4, 32), "nvfp4")
    jax_fp4.save(tmp_path / "f", {"w": w, "odd": np.arange(3, dtype=np.int8)})
    found = load_file(tmp_path / "f")
    decoded = oracle.decode(found["w.data"], found["w.scales"], "nvfp4", found["w.global_scale"])
    np.testing.assert_array_equal(decoded, values)
    assert found["odd"].tolist() == [0, 1, 2]


def test_a_stored_version_1_file_opens():
    """The file was written by the first release. Never regenerate it."""
    arrays = jax_fp4.load(VERSION_1)
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    rows = np.stack([np.tile(grid, 2), 4 * np.tile(grid[::-1], 2)])
    assert {name: getattr(w, "axis", None) for name, w in arrays.items()} == {
        "bias": None,
        "heads": (-3, -2),
        "ragged": -2,
        "rows": -1,
    }
    np.testing.assert_array_equal(oracle.values(arrays["heads"]), rows.T.reshape(4, 8, 2))
    np.testing.assert_array_equal(oracle.values(arrays["ragged"]), rows.T[:24])
    np.testing.assert_array_equal(oracle.values(arrays["rows"]), rows)
    assert arrays["rows"].global_scale.tolist() == [0.5, 0.125]
    assert (arrays["bias"].dtype, arrays["bias"].tolist()) == (jnp.bfloat16, [1.5, -2])


def test_a_stored_version_2_file_opens():
    """Never regenerate the file. Its bases and factors are ones, and its first input scale is 3."""
    arrays = jax_fp4.load(VERSION_1.with_name("version2.safetensors"))
    assert {name: w.dequantize()[0, :2].tolist() for name, w in arrays.items()} == {
        "dense": [1 + 0.5 * 2] * 2,
        "tuned": [3 * (1 + 2) + 0.25 * 2, 1 + 2 + 0.25 * 2],
    }


def test_transformed_and_adapted_weights_come_back_whole(tmp_path):
    base, rng = oracle.random_fp4(0, (2, 8, 32), "nvfp4")[0].mT, np.random.default_rng(0)
    shapes = (2, 32), (2, 16, 16), (2, 32, 3), (2, 3, 8)
    scale, rotation, a, b = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    adapted = jax_fp4.lora.Adapted
    arrays = {
        "rotated": jax_fp4.Transformed(base, rotation=rotation),
        "all": adapted(jax_fp4.Transformed(adapted(base, a, b), scale, rotation), a, -b, 0.3),
    }
    jax_fp4.save(tmp_path / "f", arrays)
    back = jax_fp4.load(tmp_path / "f")
    assert jax.tree.structure(back) == jax.tree.structure(arrays)
    jax.tree.map(np.testing.assert_array_equal, back, arrays)


def test_the_oldest_possible_version_is_written_and_a_newer_one_is_refused(tmp_path):
    jax_fp4.save(file := tmp_path / "next.safetensors", {"w": np.ones(1)})
    old = file.read_bytes()
    assert rb"version\":1" in old
    file.write_bytes(old.replace(rb"version\":1", rb"version\":%d" % (saved.VERSION + 1)))
    with pytest.raises(ValueError, match=r"next.safetensors: .*'w'.*version 3.*Upgrade"):
        jax_fp4.load(tmp_path)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch, failure):
    jax_fp4.save(tmp_path / "f", {"w": np.ones(4, np.float32)})
    before = (tmp_path / "f").read_bytes()

    def fail(descriptor):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        jax_fp4.save(tmp_path / "f", {"w": np.zeros(9, np.float32)})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_saving_over_a_file_keeps_its_mode_and_the_arrays_loaded_from_it(tmp_path):
    jax_fp4.save(tmp_path / "f", {"w": np.ones(4, np.float32)})
    (tmp_path / "f").chmod(0o600)
    old = jax_fp4.load(tmp_path / "f")["w"]
    jax_fp4.save(tmp_path / "f", {"w": old + 1})
    assert (old.tolist(), jax_fp4.load(tmp_path / "f")["w"].tolist()) == ([1] * 4, [2] * 4)
    assert (tmp_path / "f").stat().st_mode & 0o777 == 0o600


def test_what_cannot_be_saved_is_named(tmp_path):
    w = oracle.random_fp4(0, (4, 32), "mxfp4")[0]
    for arrays, message in [
        (w, "a path and a mapping"),
        ({"layer": {"step": 3}}, r"arrays\['layer.step'\].*got int"),
        ({"a": {"b": w}, "a.b": w}, "both be named 'a.b'"),
        ({("a", "b"): w}, "cannot be a name"),
        ({"w": w, "w.data": np.ones(1)}, "'w.data'.*Rename"),
        ({"o": np.array([None])}, "dtype object"),
        ({"key": jax.random.key(0)}, "PRNG key.*key_data"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jax_fp4.save(tmp_path / "f", arrays)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: jax_fp4.save(tmp_path / "f", {"w": w}))(w)
    with pytest.raises(ValueError, match="must name a file"):
        jax_fp4.save(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="absent"):
        jax_fp4.save(tmp_path / "absent" / "f", {})
    assert not list(tmp_path.iterdir())


def test_orbax_round_trip(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    pairs = {format: oracle.random_fp4(0, (2, 8, 40), format) for format in oracle.FORMATS}
    params = {format: w.mT for format, (w, _) in pairs.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", params)
        checkpointer.wait_until_finished()
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, params)
        back = checkpointer.restore(tmp_path / "step", target)
    for format, (_, values) in pairs.items():
        np.testing.assert_array_equal(oracle.values(back[format]), values.mT)


def test_block_axes_that_are_not_adjacent(tmp_path):
    w = jax_fp4.quantize(oracle.random_dense(0, (2, 16, 3))[0], "mxfp4", axis=(0, 1))
    jax_fp4.save(tmp_path / "f", {"w": w.transpose(0, 2, 1)})
    found = jax_fp4.load(tmp_path / "f")["w"]
    assert (found.shape, found.axis) == ((2, 3, 16), (-3, -1))
    np.testing.assert_array_equal(oracle.values(found.transpose(0, 2, 1)), oracle.values(w))
