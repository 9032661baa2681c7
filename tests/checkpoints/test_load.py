import json
import pickle
import shutil
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle

SCHEMES = ["modelopt", "ct_nvfp4", "ct_mxfp4", "quark", "gpt_oss"]
INDEX = "model.safetensors.index.json"


def assert_loads(made, path, **options):
    arrays = jax_fp4.load(path, **options)
    w = arrays[made.name]
    assert w.axis == -1
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays))
    np.testing.assert_allclose(oracle.values(w), made.values, rtol=2e-7)
    return arrays


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_take_their_dense_names_and_the_rest_comes_as_stored(checkpoint, scheme, shards):
    made = checkpoint(scheme)
    arrays = assert_loads(made, made.write(shards))
    others = {name for name in made.tensors if not name.startswith(made.name)}
    assert set(arrays) == others | {made.name}
    for name in others:
        np.testing.assert_array_equal(np.asarray(arrays[name]), made.tensors[name], strict=True)


def test_a_file_an_index_and_a_folder_without_an_index(checkpoint):
    single, sharded = checkpoint("quark"), checkpoint("ct_mxfp4")
    assert_loads(single, str(single.write() / "model.safetensors"))
    assert_loads(sharded, sharded.write(2) / INDEX)
    (sharded.folder / INDEX).unlink()
    (sharded.folder / "._model-00001-of-00002.safetensors").write_bytes(b"a resource fork")
    assert_loads(sharded, sharded.folder)


def test_modelopts_own_configuration_file(checkpoint):
    made = checkpoint("modelopt")
    made.config = None
    file = made.write() / "hf_quant_config.json"
    file.write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    assert_loads(made, made.folder)
    file.write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(ValueError, match=r"hf_quant_config.json: quant_algo is 'W4A8_AWQ'"):
        jax_fp4.load(made.folder)


def test_both_formats_in_one_model(checkpoint):
    made, other = checkpoint("ct_nvfp4"), checkpoint("ct_mxfp4")
    made.tensors |= {name.replace(".0.", ".1."): t for name, t in other.tensors.items()}
    made.config["config_groups"]["group_0"]["format"] = made.config["format"]
    made.config["config_groups"]["group_1"] = other.config["config_groups"]["group_0"]
    made.config["config_groups"]["group_1"]["format"] = other.config["format"]
    made.config["format"] = "mixed-precision"
    arrays = assert_loads(made, made.write())
    np.testing.assert_array_equal(oracle.values(arrays["model.layers.1.up.weight"]), other.values)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_without_a_configuration_only_telling_names_are_trusted(checkpoint, scheme):
    made = checkpoint(scheme)
    (made.write() / "config.json").unlink()
    if scheme in ("quark", "ct_mxfp4"):
        with pytest.raises(ValueError, match=r"up.weight.*no quantization_config"):
            jax_fp4.load(made.folder)
    else:
        assert_loads(made, made.folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(checkpoint, encoding):
    made = checkpoint("quark")
    for file in made.write(2).glob("*.json"):
        file.write_bytes((file.read_text() + "\n").replace("\n", "\r\n").encode(encoding))
    assert_loads(made, made.folder)


def test_links_into_a_store_of_blobs(checkpoint, tmp_path):
    made = checkpoint("ct_mxfp4")
    (tmp_path / "blobs").mkdir()
    for i, file in enumerate(list(made.write(2).iterdir())):
        file.rename(tmp_path / "blobs" / str(i))
        file.symlink_to(f"../blobs/{i}")
    assert_loads(made, made.folder)


@pytest.fixture
def published(checkpoint, tmp_path, monkeypatch):
    """A checkpoint that stands for "owner/model-1.5" at "v2", and is downloaded to `cache`."""
    hub = pytest.importorskip("huggingface_hub")
    made, cache = checkpoint("ct_nvfp4"), tmp_path / "cache"
    cache.mkdir()

    def download(repo, *, revision, allow_patterns, ignore_patterns):
        assert (repo, revision) == ("owner/model-1.5", "v2")
        for pattern in allow_patterns:
            for file in made.folder.glob(pattern):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr(hub, "snapshot_download", download)
    return made


@pytest.mark.parametrize("shards", [1, 2])
def test_an_index_of_the_dense_original_is_named(published, shards):
    places = {published.name: "model-00001-of-00009.safetensors"}
    (published.write(shards) / INDEX).write_text(json.dumps({"weight_map": places}))
    with pytest.raises(FileNotFoundError, match=r"00009.*dense original, delete it"):
        jax_fp4.load(published.folder)
    (published.folder / INDEX).unlink()
    assert_loads(published, "owner/model-1.5", revision="v2")


@pytest.mark.parametrize("index", [INDEX, f"diffusion_pytorch_{INDEX}"])
def test_a_hub_id_fetches_only_the_shards_in_the_index(published, tmp_path, monkeypatch, index):
    (published.write(2) / "consolidated.safetensors").write_text("a second copy")
    (published.folder / INDEX).rename(published.folder / index)
    assert_loads(published, "owner/model-1.5", revision="v2")
    assert not (tmp_path / "cache/consolidated.safetensors").exists()

    monkeypatch.chdir(tmp_path)
    for typo in "cache/model", "folder/model.safetensors", "./a/b", "model":
        with pytest.raises(FileNotFoundError, match="does not exist"):
            jax_fp4.load(typo)


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu")[:4])


def test_sharding_by_name_and_shape(checkpoint, mesh):
    made = checkpoint("modelopt")
    seen = {}

    def place(name, shape):
        seen[name] = shape
        return NamedSharding(mesh, P("x", "y") if len(shape) == 2 else P())

    arrays = assert_loads(made, made.write(), sharding=place)
    assert seen == {name: array.shape for name, array in arrays.items()}
    w = arrays[made.name]
    pieces = [leaf.addressable_shards[3].data.shape for leaf in (w.data, w.scales, w.global_scale)]
    assert pieces == [(4, 16), (4, 2), ()]
    assert arrays["lm_head.weight"].addressable_shards[3].data.shape == (2, 32)


def test_one_placement_for_all(checkpoint, mesh):
    made, device = checkpoint("quark"), jax.devices("cpu")[1]
    arrays = assert_loads(made, made.write(), sharding=device)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(arrays))
    with jax.set_mesh(mesh):
        w = jax_fp4.load(made.folder, sharding=P("y"))[made.name]
    assert w.data.addressable_shards[0].data.shape == (4, 32)
    with pytest.raises(TypeError, match="set_mesh"):
        jax_fp4.load(made.folder, sharding=P("y"))
    with pytest.raises(ValueError, match=r"(?s)up.input_scale.*pass a function"):
        jax_fp4.load(checkpoint("modelopt").write(), sharding=NamedSharding(mesh, P("x")))


def test_host_memory_stays_under_two_tensors(tmp_path, monkeypatch):
    size = 1 << 20
    jax_fp4.save(tmp_path / "f", {str(i): np.zeros(size, np.uint8) for i in range(8)})
    # Stands for a device with memory of its own: on a CPU the result is the host copy.
    monkeypatch.setattr(jax, "device_put", lambda array, device: array.size)
    jax_fp4.load(tmp_path / "f")
    tracemalloc.start()
    jax_fp4.load(tmp_path / "f")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size <= peak < 1.5 * size


def test_progress(checkpoint, capsys):
    folder = checkpoint("quark").write()
    jax_fp4.load(folder)
    assert not capsys.readouterr().err
    jax_fp4.load(folder, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_missing_or_misshapen_part_is_named(checkpoint, scheme):
    made = checkpoint(scheme)
    whole = made.tensors
    for name in (name for name in whole if name.startswith(made.name)):
        made.tensors = {other: tensor for other, tensor in whole.items() if other != name}
        with pytest.raises(ValueError, match=rf"model.safetensors: tensor '{made.name}.*missing"):
            jax_fp4.load(made.write())
        for wrong in np.stack([whole[name]] * 2, -1), whole[name].astype(np.int32):
            made.tensors = whole | {name: wrong}
            with pytest.raises(ValueError, match=rf"model.safetensors: tensor '{made.name}"):
                jax_fp4.load(made.write())


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize("scheme,suffix", [("modelopt", "_scale_2"), ("ct_nvfp4", "_global_scale")])
def test_a_global_scale_is_positive_and_finite(checkpoint, scheme, suffix, value):
    made = checkpoint(scheme)
    made.tensors[made.name + suffix] = np.array([value], np.float32)
    with pytest.raises(ValueError, match=f"{suffix}' must be positive and finite"):
        jax_fp4.load(made.write())


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("scheme", ["modelopt", "ct_nvfp4"])
@pytest.mark.parametrize("keep_own", [True, False])
def test_multiplying_or_dividing_is_never_guessed(checkpoint, scheme, declared, keep_own):
    made = checkpoint(scheme)
    names = [f"{made.name}_scale_2", f"{made.name}_global_scale"]
    own, other = names if scheme == "modelopt" else reversed(names)
    made.tensors[other] = made.tensors[own] if keep_own else made.tensors.pop(own)
    made.config = made.config if declared else None
    with pytest.raises(ValueError, match=f"model.safetensors: tensor '{made.name}"):
        jax_fp4.load(made.write())


@pytest.mark.parametrize(
    "change",
    [
        {"format": "pack-quantized"},
        {"config_groups": {"g": {"weights": {"type": "int", "num_bits": 4}}}},
        {"config_groups": {"g": {"weights": {"group_size": 128}}}},
        {"config_groups": ["g"]},
        {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
        {"sparsity_config": {"format": "sparse-24-bitmask"}},
        {"quant_method": "awq"},
        {"quant_method": "quark"},
    ],
)
def test_an_unknown_scheme_is_refused(checkpoint, change):
    made = checkpoint("ct_mxfp4")
    made.config |= change
    with pytest.raises(ValueError, match=r"config.json: .*up.weight_packed' .*cannot be decoded"):
        jax_fp4.load(made.write())


def test_a_zero_point_is_not_dropped(checkpoint):
    made = checkpoint("ct_mxfp4")
    made.tensors[f"{made.name}_zero_point"] = np.ones((8, 2), np.uint8)
    with pytest.raises(ValueError, match="weight_zero_point"):
        jax_fp4.load(made.write())


def test_two_tensors_for_one_name(checkpoint):
    made = checkpoint("ct_mxfp4")
    made.tensors[made.name] = np.ones((8, 64), np.float32)
    with pytest.raises(ValueError, match="would both load as"):
        jax_fp4.load(made.write())


def test_a_truncated_file_names_the_tensor_that_is_cut(checkpoint):
    file = checkpoint("quark").write() / "model.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    with pytest.raises(ValueError, match=r"model.safetensors: tensor '.*weight_scale'.*truncated"):
        jax_fp4.load(file)
    for length in 0, 5, 50:
        file.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"model.safetensors .*truncated"):
            jax_fp4.load(file)


def test_a_missing_shard(checkpoint):
    folder = checkpoint("quark").write(3)
    (folder / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"00003-of-00003.*'lm_head.weight'"):
        jax_fp4.load(folder)
    (folder / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match="00003-of-00003"):
        jax_fp4.load(folder)


def test_an_index_that_promises_too_much(checkpoint):
    folder = checkpoint("quark").write()
    (folder / INDEX).write_text('{"weight_map": {"ghost": "model.safetensors"}}')
    with pytest.raises(ValueError, match=r"model.safetensors: tensor 'ghost' is missing"):
        jax_fp4.load(folder)


def test_an_index_may_not_leave_its_folder(checkpoint):
    inside, outside = checkpoint("quark").write(), checkpoint("modelopt").write()
    beside = "../modelopt/model.safetensors"
    for shard in (
        beside,
        f"a/../{beside}",
        beside.replace("/", "\\"),
        f"{outside}/model.safetensors",
    ):
        (inside / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
        with pytest.raises(ValueError, match=r"index.json: tensor 'lm_head.weight'.*outside"):
            jax_fp4.load(inside)


def test_pickles_and_pointers_are_recognised_and_not_opened(tmp_path):
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps({"w": 1}))
    for path in tmp_path, tmp_path / "pytorch_model.bin":
        with pytest.raises((ValueError, FileNotFoundError), match="pickle"):
            jax_fp4.load(path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        jax_fp4.load(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / INDEX)
    with pytest.raises(ValueError, match=r"index.json is not valid JSON.*git-lfs"):
        jax_fp4.load(tmp_path)


def test_a_large_integer_does_not_wrap(tmp_path):
    jax_fp4.save(tmp_path / "f", {"seen": np.array([2**40])})
    with pytest.raises(ValueError, match="'seen' does not fit int32"):
        jax_fp4.load(tmp_path / "f")
    with jax.enable_x64():
        assert jax_fp4.load(tmp_path / "f")["seen"] == 2**40
