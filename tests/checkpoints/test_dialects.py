import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle

save_file = pytest.importorskip("safetensors.numpy").save_file

WRITTEN = Path(__file__).with_name("written")
E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
QUARK_MXFP4 = {"weight": {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}}
QUARK = {"quant_method": "quark", "global_quant_config": QUARK_MXFP4}


@pytest.fixture
def load(tmp_path):
    def load(tensors, config=None, metadata=None, **options):
        contiguous = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
        save_file(contiguous, tmp_path / "model.safetensors", metadata)
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        return jax_fp4.load(tmp_path, **options)

    return load


def assert_values(array, want):
    if isinstance(array, jax_fp4.FP4Array):
        np.testing.assert_allclose(oracle.values(array), want, rtol=3e-7)
    else:
        assert array.dtype == "bfloat16"
        np.testing.assert_allclose(np.asarray(array, np.float64), want, rtol=2**-8)


def nvfp4(shape=(8, 64), suffixes=("", "_scale", "_scale_2"), name="a.weight"):
    data, scales, g = oracle.random_parts(0, shape, "nvfp4")
    tensors = dict(zip((name + s for s in suffixes), (data, scales.view(E4M3), g), strict=True))
    return tensors, oracle.decode(data, scales, "nvfp4", g)


def swizzled(shape, high_first):
    tensors, values = nvfp4(shape)
    data, scales = oracle.tiled(
        tensors["a.weight"], tensors["a.weight_scale"].view("u1"), "blocked"
    )
    tensors["a.weight_scale"] = scales.reshape(128 * len(scales), -1).view(E4M3)
    return tensors | {"a.weight": data << 4 | data >> 4 if high_first else data}, values


@pytest.mark.parametrize("writer", ["comfyui", "mlx", "modelopt", "quark", "torchao"])
def test_a_writers_own_file_loads_to_its_own_values(writer):
    arrays = jax_fp4.load(WRITTEN / writer)
    for name, want in np.load(WRITTEN / writer / "values.npz").items():
        assert isinstance(arrays[name], jax_fp4.FP4Array) == ("fp4" in name or "mlp" in name)
        assert_values(arrays[name], want)


def mixed(algorithm, **more):
    layers = {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": algorithm, **more}}
    return NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def compressed(**weights):
    group = {"format": "float-quantized", "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"eight": group}}


QUARK_TILES = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [32, 32]}}


@pytest.mark.parametrize(
    "config,suffix,tile,shape,dtype",
    [
        (mixed("FP8"), "weight_scale", (200, 320), (), "f4"),
        (mixed("FP8_PER_CHANNEL_PER_TOKEN"), "weight_scale", (1, 320), (200,), "f4"),
        (mixed("MXFP8"), "weight_scale", (1, 32), (200, 10), "u1"),
        (mixed("FP8_BLOCK_SCALES"), "weight_scale_inv", (128, 128), (2, 3), "f4"),
        (mixed("FP8_PB_WO", group_size=64), "weight_scale", (64, 64), (4, 1, 5, 1), "f4"),
        (compressed(strategy="channel"), "weight_scale", (1, 320), (200, 1), ml_dtypes.bfloat16),
        (compressed(block_structure=[128, 64]), "weight_scale", (128, 64), (2, 5), "f4"),
        (
            QUARK | {"layer_quant_config": {"b": QUARK_TILES}},
            "weight_scale",
            (32, 32),
            (7, 10),
            "u1",
        ),
        (DEEPSEEK, "scale", (128, 128), (2, 3), E8M0),
        (QUARK, "weight_scale_inv", (128, 128), (2, 3), "f4"),
        (compressed(strategy="channel"), "weight_scale_inv", (128, 128), (2, 3), "f4"),
    ],
)
@pytest.mark.parametrize("batch", [(), (5,)])
def test_fp8_is_decoded_even_where_the_last_tiles_are_partial(
    load, config, suffix, tile, shape, dtype, batch
):
    rng = np.random.default_rng(0)
    data = rng.uniform(-448, 448, (*batch, 200, 320)).astype(E4M3)
    powers = rng.integers(-20, -5, batch + shape)
    scales = (powers + 127 if dtype == "u1" else 2.0**powers).astype(dtype)
    grid = (2.0**powers).reshape(*batch, -(-200 // tile[0]), -1)
    steps = grid[..., np.arange(200) // tile[0], :][..., np.arange(320) // tile[1]]
    arrays = load({"b.weight": data, f"b.{suffix}": scales}, config)
    assert list(arrays) == ["b.weight"]
    assert_values(arrays["b.weight"], data.astype(np.float64) * steps)


def test_deepseeks_mxfp4_beside_modelopts_nvfp4(load):
    tensors, four = nvfp4()
    data, scales, _ = oracle.random_parts(1, (8, 64), "mxfp4")
    draft = {"mtp.w1.weight": data.view(np.int8), "mtp.w1.scale": scales.view(E8M0)}
    arrays = load(tensors | draft, mixed("NVFP4") | DEEPSEEK)
    assert_values(arrays["a.weight"], four)
    assert_values(arrays["mtp.w1.weight"], oracle.decode(data, scales, "mxfp4"))
    with pytest.raises(ValueError, match=r"'mtp.w1.* no quantization_config"):
        load(draft)


def test_modelopts_fused_experts_come_as_n_by_k(load):
    tensors, values = nvfp4((3, 8, 64), ("", "_weight_scale", "_weight_scale_2"), "experts.up_proj")
    tensors = {name: t.mT if t.ndim == 3 else t for name, t in tensors.items()}
    tensors |= {"experts.up_proj_bias": np.ones((3, 8)), "experts.up_proj_input_scale": np.ones(())}
    assert_values(load(tensors, NVFP4)["experts.up_proj"], values)


@pytest.mark.parametrize("config", [NVFP4, None])
def test_inklings_names(load, config):
    tensors, values = nvfp4((3, 8, 64), ("", ".scale", ".scale2"), "experts.w2_weight")
    tensors["experts.w2_weight.input_amax"] = np.ones(1)
    assert_values(load(tensors, config)["experts.w2_weight"], values)


@pytest.mark.parametrize("shape", [(128, 64), (48, 80)])
def test_the_header_tells_comfyui_from_modelopts_diffusion_export(load, shape):
    header = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "nvfp4"}}})}
    tensors, values = swizzled(shape, high_first=True)
    assert_values(load(tensors, metadata=header)["a.weight"], values)
    assert_values(load(tensors, layout="comfyui")["a.weight"], values)

    header["quantization_config"] = json.dumps(NVFP4)
    tensors, values = swizzled(shape, high_first=False)
    layout = "modelopt_swizzled" if shape == (128, 64) else None  # Else the padding shows it.
    assert_values(load(tensors, metadata=header, layout=layout)["a.weight"], values)


@pytest.mark.parametrize("high_first", [False, True])
@pytest.mark.parametrize("scales", ["linear", "swizzled"])
def test_sglangs_settings_give_the_layout(load, high_first, scales):
    tensors, values = swizzled((128, 64), high_first)
    if scales == "linear":
        tensors["a.weight_scale"] = nvfp4((128, 64))[0]["a.weight_scale"]
    config = NVFP4 | {"swap_weight_nibbles": high_first, "checkpoint_weight_scale_layout": scales}
    header = {"quantization_config": json.dumps(config)}
    assert_values(load(tensors, config, header)["a.weight"], values)
    with pytest.raises(ValueError, match="checkpoint_weight_scale_layout is 'shuffled'"):
        load(tensors, config | {"checkpoint_weight_scale_layout": "shuffled"})


def test_comfyuis_scales_may_be_typed_as_bytes(load):
    tensors, values = swizzled((48, 80), high_first=True)
    tensors["a.weight_scale"] = tensors["a.weight_scale"].view("u1")
    tensors["a.comfy_quant"] = np.frombuffer(b'{"format": "nvfp4"}', np.uint8)
    assert_values(load(tensors)["a.weight"], values)


def test_modelopts_other_ways_to_name_an_algorithm(load):
    tensors, values = nvfp4()
    assert_values(load(tensors, {"quant_method": "modelopt"})["a.weight"], values)
    data, scales, _ = oracle.random_parts(0, (8, 64), "mxfp4")
    arrays = load({"a.weight": data, "a.weight_scale": scales}, NVFP4 | {"quant_algo": "mxfp4"})
    assert_values(arrays["a.weight"], oracle.decode(data, scales, "mxfp4"))


@pytest.mark.parametrize("header", [None, {"quantization_config": json.dumps(NVFP4)}])
def test_a_layout_that_nothing_proves_is_refused(load, header):
    tensors, values = nvfp4((128, 64))
    with pytest.raises(ValueError, match=r"'a.weight' .*layout='modelopt'"):
        load(tensors, metadata=header)
    assert_values(load(tensors, metadata=header, layout="modelopt")["a.weight"], values)
    narrow = nvfp4((8, 64), name="b.weight")[0]  # Its scales could not be swizzled.
    assert_values(load(tensors | narrow, metadata=header)["a.weight"], values)


def test_a_layout_that_contradicts_the_file_is_refused(load, tmp_path):
    whole, padded = nvfp4((128, 64))[0], swizzled((48, 80), high_first=True)[0]
    comfyui = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "nvfp4"}}})}
    for tensors, config, header, layout in [
        (whole, NVFP4, None, "comfyui"),
        (whole, NVFP4, None, "modelopt_swizzled"),
        (whole, NVFP4 | {"checkpoint_weight_scale_layout": "swizzled"}, None, "modelopt"),
        (whole, None, {"quantization_config": json.dumps(NVFP4)}, "comfyui"),
        (whole, None, comfyui, "modelopt"),
        (whole, QUARK, None, "comfyui"),
        (whole | nvfp4((8, 64), name="b.weight")[0], None, None, "comfyui"),
        (padded, None, None, "modelopt"),
    ]:
        with pytest.raises(ValueError, match=f"layout='{layout}' contradicts"):
            load(tensors, config, header, layout=layout)
    with pytest.raises(ValueError, match="layout="):
        load(padded)
    jax_fp4.save(tmp_path / "own", {"w": np.ones(1)})
    with pytest.raises(ValueError, match="records its own layout"):
        jax_fp4.load(tmp_path / "own", layout="comfyui")


@pytest.mark.parametrize("part", ["smooth", "weight_gain", "u_input.weight"])
def test_a_layers_unknown_tensor_must_be_excluded_by_name(load, part):
    tensors, values = nvfp4()
    tensors |= {f"a.{part}": np.ones(64, "f4"), "a.bias": np.ones(8, "f4")}
    for options in {}, {"include": "weight$"}, {"exclude": "bias"}:
        with pytest.raises(ValueError, match=f"'a.weight' comes with 'a.{part}'.*exclude="):
            load(tensors, NVFP4, **options)
    assert_values(load(tensors, NVFP4, exclude=part)["a.weight"], values)
    assert list(load(tensors, NVFP4, include=part)) == [f"a.{part}"]


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_auto_round(load, format):
    data, scales, g = oracle.random_parts(0, (8, 64), format)
    tensors = {"a.weight_packed": data, "a.weight_scale": scales}
    if format == "nvfp4":
        tensors |= {"a.weight_scale": scales.view(E4M3), "a.weight_global_scale": 1 / g[None]}
    config = {"quant_method": "auto-round", "data_type": f"{format[:2]}_fp", "bits": 4}
    config["extra_config"] = {"head": {"bits": 16, "data_type": "float"}}
    assert_values(load(tensors, config)["a.weight"], oracle.decode(data, scales, format, g))
    for change, message in [
        ({"extra_config": {"a": {"data_type": "mx_int"}}}, "data_type is 'mx_int'"),
        ({"group_size": 128}, "group_size is 128"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(tensors, config | change)


def test_an_fp8_table_in_pieces_with_one_scale(load):
    pieces = {f"t.shard_{i}.weight": np.full((4, 8), i + 1, E4M3) for i in range(2)}
    arrays = load(pieces | {"t.weight_scale": np.float32([0.25])}, NVFP4)
    assert list(arrays) == list(pieces)
    for name, piece in pieces.items():
        assert_values(arrays[name], piece.astype(np.float64) / 4)


@pytest.mark.parametrize("rows", [192, 240])  # With 240, plain tiles would have as many scales.
def test_fp8_tiles_that_restart_for_each_key_head(tmp_path, rows):
    scales = np.float32([[1], [2], [4], [8]])
    tensors = {"qkv_proj.weight": np.ones((2 * rows, 128), E4M3)}
    save_file(tensors | {"qkv_proj.weight_scale_inv": scales}, tmp_path / "model.safetensors")
    config = {"model_type": "mimo_v2", "num_key_value_heads": 2, "quantization_config": DEEPSEEK}
    (tmp_path / "config.json").write_text(json.dumps(config))
    want = np.repeat(scales, [128, rows - 128] * 2, axis=0) * np.ones(128)
    assert_values(jax_fp4.load(tmp_path)["qkv_proj.weight"], want)


@pytest.mark.parametrize("dtype", ["i1", "u1", "u4", "i4"])
def test_packed_integers_never_load_as_a_weight(load, dtype):
    tensors = {"a.weight": np.ones((8, 8), dtype), "ids": np.ones((2, 8), dtype)}
    with pytest.raises(ValueError, match=r"model.safetensors: tensor 'a.weight'.*quantised"):
        load(tensors)
    assert list(load(tensors, exclude=r"^a\.")) == ["ids"]


def test_scales_mark_a_weight_of_any_name_and_a_name_alone_does_not(load):
    with pytest.raises(ValueError, match=r"'experts.w1' .*quantised"):
        load({"experts.w1": np.ones((8, 8), E4M3), "experts.w1_scale": np.ones(1)}, DEEPSEEK)
    dense = dict.fromkeys(["b.weight", "b.scale", "b.scale2", "layer_scales"], np.ones((2, 2)))
    assert set(load(dense, NVFP4)) == set(dense)


def test_fp8_without_its_scale(load):
    tensors = {"b.weight": np.ones((8, 8), E4M3)}
    with pytest.raises(ValueError, match=r"FP8 with no scale.*layout=.*exclude="):
        load(tensors)
    assert load(tensors, layout="unscaled_fp8")["b.weight"].dtype == E4M3
    with pytest.raises(ValueError, match=r"'b.weight'.*missing"):
        load(tensors, mixed("FP8"))


def test_leaving_out_a_zero_point_does_not_let_its_weight_load(load):
    with pytest.raises(ValueError, match="weight_zero_point"):
        load(nvfp4()[0] | {"a.weight_zero_point": np.ones(8, "u1")}, NVFP4, include="weight$")


def test_an_unknown_scheme_is_named_with_its_own_layer(load):
    tensors = nvfp4()[0] | {"b.weight": np.ones((2, 2), "u1")}
    with pytest.raises(ValueError, match=r"config.json: quant_algo is 'W4A16_AWQ'.*'b.weight'"):
        load(tensors, mixed("W4A16_AWQ"))
    wildcard = QUARK | {"layer_quant_config": {"*b*.weight": {"weight": {"dtype": "uint4"}}}}
    with pytest.raises(ValueError, match=r"dtype is 'uint4'.*'b.weight'"):
        load(tensors, wildcard)
    with pytest.raises(ValueError, match=r"type is 'int'.*'b.weight'"):
        load(tensors | {"b.weight": np.ones((2, 2), "i1")}, compressed(type="int"))
    for settings in {"format": "awq_w4a16"}, {"format": "int8_tensorwise", "new_option": True}:
        marker = np.frombuffer(json.dumps(settings).encode(), np.uint8)
        with pytest.raises(ValueError, match=f"'b.weight' is in ComfyUI's.*{settings['format']}"):
            load({"b.weight": np.ones((2, 2), "i1"), "b.comfy_quant": marker})


def test_a_pruned_experts_global_scale_may_be_zero(load):
    tensors, values = nvfp4((3, 8, 64))
    tensors["a.weight"][1], tensors["a.weight_scale"][1], tensors["a.weight_scale_2"][1] = (
        0,
        np.nan,
        0,
    )
    values[1] = 0
    assert_values(load(tensors, NVFP4)["a.weight"], values)


def test_settings_are_found_where_each_family_keeps_them(tmp_path):
    shutil.copyfile(WRITTEN / "quark/model.safetensors", tmp_path / "consolidated.safetensors")
    settings = json.loads((WRITTEN / "quark/config.json").read_text())
    name, want = next(iter(np.load(WRITTEN / "quark/values.npz").items()))
    for file, content in ("params.json", settings), ("config.json", {"llm_config": settings}):
        (tmp_path / file).write_text(json.dumps(content))
        assert_values(jax_fp4.load(tmp_path)[name], want)
        (tmp_path / file).unlink()


@pytest.mark.parametrize("text", ["", "[0.1, 0.01]", '{"step": 1}\n{"step": 2}\n'])
def test_a_params_file_that_is_not_mistrals_is_passed_over(tmp_path, text):
    save_file({"norm": np.arange(3, dtype="f4")}, tmp_path / "model.safetensors")
    (tmp_path / "params.json").write_text(text)
    assert jax_fp4.load(tmp_path)["norm"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("index", ["model", "diffusion_pytorch_model"])
def test_the_index_decides_between_shards(tmp_path, index):
    new = {"a.weight": np.ones((8, 64), "f4")}
    save_file(nvfp4()[0] | {"norm": np.ones(2)}, tmp_path / "base.safetensors")
    save_file(new, tmp_path / "overlay.safetensors")
    places = {"norm": "base.safetensors", "a.weight": "overlay.safetensors"}
    (tmp_path / f"{index}.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    arrays = jax_fp4.load(tmp_path)
    assert set(arrays) == set(places)
    np.testing.assert_array_equal(arrays["a.weight"], new["a.weight"])


@pytest.mark.parametrize("first,count", [(0, 3), (0, 4), (1, 4)])
@pytest.mark.parametrize("holds", ["layers", "tables"])
def test_any_missing_shard_is_noticed_without_an_index(tmp_path, first, count, holds):
    """Writers number four shards 0 to 3 "of 3", 0 to 3 "of 4", or 1 to 4 "of 4"."""
    tensors = [{f"model.layers.{i}.w": np.ones(1)} for i in range(4)]
    config = {"text_config": {"num_hidden_layers": 4}}
    if holds == "tables":
        tensors = [{"embed": np.ones((9, 2))}, *tensors[:2], {"lm_head": np.ones((9, 2))}]
        config = {"num_hidden_layers": 2, "vocab_size": 9, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    files = [tmp_path / f"model-{first + i:05}-of-{count:05}.safetensors" for i in range(4)]
    for file, own in zip(files, tensors, strict=True):
        save_file(own, file)
    assert len(jax_fp4.load(tmp_path)) == 4
    for file in files:
        hidden = file.rename(tmp_path / "hidden")
        with pytest.raises(FileNotFoundError, match="is missing"):
            jax_fp4.load(tmp_path)
        hidden.rename(file)


def test_shards_that_nothing_shows_to_be_complete_are_refused(tmp_path):
    files = [tmp_path / f"model-{i:05}-of-00002.safetensors" for i in range(3)]
    for i, file in enumerate(files):
        save_file({f"model.layers.{i}.w": np.ones(1)}, file)
    assert len(jax_fp4.load(tmp_path)) == 3
    for file in files[0], files[2]:
        hidden = file.rename(tmp_path / "hidden")
        with pytest.raises(FileNotFoundError, match=f"{file.name} is missing"):
            jax_fp4.load(tmp_path)
        hidden.rename(file)
