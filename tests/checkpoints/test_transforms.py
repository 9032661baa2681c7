"""Layers that scale or rotate their input load as weights for which `x @ w.T` is right."""

import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle

save_file = pytest.importorskip("safetensors.numpy").save_file

WRITTEN = Path(__file__).with_name("written")
SIGNS = np.kron([[1, 1], [1, -1]], [[1, 1], [-1, 1]]).astype(np.int8)  # It is not symmetric.
ROTATION = np.kron(np.eye(16), SIGNS / 2)
QUARK = {"quant_method": "quark"}
QUARK["global_quant_config"] = {
    "weight": {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}


def write(folder, tensors, config, name="model.safetensors"):
    save_file({name: np.array(t, order="C") for name, t in tensors.items()}, folder / name)
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def mxfp4(*layers, suffix=""):
    """The same weight for each layer, and its values."""
    data, scales, _ = oracle.random_parts(0, (8, 64), "mxfp4")
    parts = {f"weight{suffix}": data, "weight_scale": scales}
    tensors = {f"{layer}.{name}": part for layer in layers for name, part in parts.items()}
    return tensors, oracle.decode(data, scales, "mxfp4")


def assert_layer(w, want, tolerance=1e-5):
    x = np.random.default_rng(0).normal(size=(3, want.shape[-1])).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        error = np.linalg.norm(x @ w.T - x @ want.T)
    assert error < tolerance * np.linalg.norm(x @ want.T)


def quark_rotating(*layers, size=4):
    online = {"online_rotation_layers": layers}
    return QUARK | {"algo_config": [{"rotation_size": size, "online_config": online}]}


@pytest.mark.parametrize(
    "writer", ["modelopt_awq", "modelopt_svdquant", "quark_rotation", "compressed_hadamard"]
)
def test_a_writers_own_file_gives_its_own_outputs(writer):
    arrays = jax_fp4.load(WRITTEN / writer)
    for name, want in np.load(WRITTEN / writer / "values.npz").items():
        assert_layer(arrays[name], want)
        assert any(leaf.nbytes == want.size // 2 for leaf in jax.tree.leaves(arrays[name]))
    assert all(
        name.endswith((".weight", ".input_scale")) and "_input" not in name for name in arrays
    )


def test_quarks_shared_and_trained_rotations(tmp_path):
    tensors, values = mxfp4("shared", "trained", "plain")
    scale = np.linspace(0.5, 2, 64, dtype=np.float32)
    tensors |= {"model.shared_input_rotation_4": SIGNS, "shared.input_prescale": scale}
    tensors |= {"trained.input_rotation": SIGNS.T * 0.5, "dense.weight": values.astype(np.float32)}
    arrays = jax_fp4.load(write(tmp_path, tensors, quark_rotating("shared", "trained", "dense")))
    assert_layer(arrays.pop("shared.weight"), values @ ROTATION.T * scale)
    assert_layer(arrays.pop("trained.weight"), values @ ROTATION)
    assert_layer(arrays.pop("dense.weight"), values @ ROTATION.T)
    assert_layer(arrays.pop("plain.weight"), values)
    assert not arrays


def test_every_linear_layer_takes_the_one_stored_matrix(tmp_path):
    tensors, values = mxfp4("a", "b", suffix="_packed")
    tensors |= dict.fromkeys(["dense.weight", "table.weight", "lm_head.weight"], np.float32(values))
    use = {"targets": ["Linear"], "location": "input", "ignore": ["lm_head"]}
    group = {"type": "hadamard", "head_dim": 4, "apply": [use]}
    config = COMPRESSED | {"ignore": ["dense", "lm_head"]}
    config["transform_config"] = {"config_groups": {"v": group}}
    with pytest.raises(ValueError, match=r"v_input.weight' is missing"):
        jax_fp4.load(write(tmp_path, tensors, config))
    tensors["a.v_input.weight"] = SIGNS.astype(ml_dtypes.bfloat16)
    for name, w in jax_fp4.load(write(tmp_path, tensors, config)).items():
        assert_layer(w, values if name[0] in "tl" else values @ ROTATION.T)
    for change, message in [
        ({"location": "output"}, "something other than a layer's input"),
        ({"targets": ["re:model.a"]}, "matches no layer"),
        ({"ignore": ["model.dense"]}, "may or may not be rotated"),
    ]:
        group["apply"] = [use | change]
        with pytest.raises(ValueError, match=message):
            jax_fp4.load(write(tmp_path, tensors, config))


@pytest.mark.parametrize(
    ("stored", "listed"),
    [("mlp.gate", "mlp.gate"), ("embed_out", "embed_out"), ("embed_out", "lm_head")],
    ids=["router", "head named as a table", "renamed head"],
)
def test_a_dense_layer_of_unknown_class_must_be_named(tmp_path, stored, listed):
    tensors, values = mxfp4("a", suffix="_packed")
    tensors |= {f"{stored}.weight": np.float32(values), "a.v_input.weight": np.float32(SIGNS)}

    def load(targets=(), ignore=()):
        use = {"targets": ["Linear", *targets], "location": "input", "ignore": list(ignore)}
        groups = {"config_groups": {"v": {"type": "hadamard", "head_dim": 4, "apply": [use]}}}
        config = COMPRESSED | {"ignore": [listed], "transform_config": groups}
        return jax_fp4.load(write(tmp_path, tensors, config))[f"{stored}.weight"]

    with pytest.raises(ValueError, match=f"add '{stored}' to the transform's `targets`"):
        load()
    assert_layer(load(targets=[stored]), values @ ROTATION.T)
    assert_layer(load(ignore=[stored]), values)


@pytest.mark.parametrize("scaled", [(0, 1), (1,)])
def test_experts_stack_and_shard_with_their_scales(tmp_path, scaled):
    tensors, values = mxfp4("experts.0.up", "experts.1.up")
    scales = np.ones((2, 64), np.float32)
    for i in scaled:
        tensors[f"experts.{i}.up.pre_quant_scale"] = scales[i] = np.arange(1, 65, dtype="f4") + i
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    options = {"stack_experts": True, "sharding": jax.NamedSharding(mesh, jax.P("x"))}
    (w,) = jax_fp4.load(write(tmp_path, tensors, QUARK), **options).values()
    assert w.input_scale.addressable_shards[0].data.shape == (1, 64)
    np.testing.assert_allclose(w.dequantize(), values * scales[:, None], rtol=1e-6)


def test_a_transform_that_is_incomplete_or_does_not_fit_is_refused(tmp_path):
    tensors, ones = mxfp4("a")[0], np.ones(64, np.float32)
    for more, config, message in [
        ({}, quark_rotating("a"), "'a.input_rotation' is missing"),
        ({}, quark_rotating("model.a"), "names 'model.a', which is absent"),
        ({"shared_input_rotation_4": SIGNS}, QUARK, "does not say which layers"),
        ({"a.input_rotation": np.ones((12, 12), np.int8)}, QUARK, "size divides K = 64"),
        ({"a.input_rotation": 0 * SIGNS}, QUARK, "only 1 and -1"),
        ({"a.pre_quant_scale": ones[:32]}, QUARK, r"must have shape \[64\]"),
        ({"a.pre_quant_scale": ones * np.nan}, QUARK, "holds NaN"),
        ({"a.svdquant_lora_a": ones[None]}, QUARK, "svdquant_lora_b' is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax_fp4.load(write(tmp_path, tensors | more, config))


def test_a_lone_shard_may_lack_its_layers_input_scale(tmp_path):
    shard = tmp_path / "model-00001-of-00002.safetensors"
    shard.write_bytes((WRITTEN / "modelopt_awq/model.safetensors").read_bytes())
    (tmp_path / "config.json").write_bytes((WRITTEN / "modelopt_awq/config.json").read_bytes())
    with pytest.raises(ValueError, match="input transform in another shard"):
        jax_fp4.load(shard)
