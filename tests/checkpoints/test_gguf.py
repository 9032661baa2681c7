import numpy as np
import pytest

import jax_fp4
import oracle

gguf = pytest.importorskip("gguf")
KINDS = gguf.GGMLQuantizationType


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def write_gguf(tmp_path):
    """Writes model*.gguf, and returns each tensor as `gguf` decodes it."""

    def write(**options):
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", **options)
        values = {}
        for seed, (kind, shape) in enumerate(
            {"F32": (5,), "BF16": (2, 32), "Q8_0": (3, 64), "MXFP4": (2, 3, 96)}.items()
        ):
            raw = gguf.quantize(oracle.random_dense(seed, shape, np.float32)[0], KINDS[kind])
            writer.add_tensor(kind, raw, raw_dtype=KINDS[kind])
            values[kind] = gguf.dequantize(raw, KINDS[kind])
        finish(writer)
        return values

    return write


@pytest.mark.parametrize("split", [0, 2])
def test_tensors_decode_as_gguf_decodes_them(write_gguf, tmp_path, split):
    values = write_gguf(split_max_tensors=split)
    arrays = jax_fp4.load(min(tmp_path.iterdir()))
    np.testing.assert_array_equal(oracle.values(arrays.pop("MXFP4")), values.pop("MXFP4"))
    assert arrays["BF16"].dtype == "bfloat16"
    for name, want in values.items():
        np.testing.assert_array_equal(np.asarray(arrays[name], np.float32), want)


@pytest.mark.parametrize("suffix", [None, "scale", "weight.scale"])
def test_nvfp4_stays_packed_and_takes_its_global_scale(tmp_path, suffix):
    rng = np.random.default_rng(0)
    raw = rng.integers(0, 256, (3, 100, 40, 36), np.uint8)
    raw[..., :4] %= 128
    raw, factors = raw.reshape(3, 100, -1), np.float32([1e-4, 3e-5, 2])
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("up.weight", raw, raw_dtype=KINDS.NVFP4)
    writer.add_tensor(f"up.{suffix or 'input_scale'}", factors)
    finish(writer)
    arrays = jax_fp4.load(tmp_path / "model.gguf")
    want = gguf.dequantize(raw, KINDS.NVFP4) * (factors[:, None, None] if suffix else 1)
    np.testing.assert_allclose(oracle.values(arrays.pop("up.weight")), want, rtol=1e-7)
    assert list(arrays) == ([] if suffix else ["up.input_scale"])


def test_a_scale_beside_another_type_is_refused(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("up.weight", np.ones((2, 32), np.float16))
    writer.add_tensor("up.scale", np.float32([1e-4]))
    finish(writer)
    with pytest.raises(ValueError, match=r"'up.weight' comes with 'up.scale'"):
        jax_fp4.load(tmp_path / "model.gguf")


def test_a_part_of_a_split_file_is_not_taken_for_the_whole(write_gguf, tmp_path):
    write_gguf(split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(FileNotFoundError, match=second.name):
        jax_fp4.load(first)
    with pytest.raises(ValueError, match="one of 2 parts"):
        jax_fp4.load(tmp_path / "renamed.gguf")


def test_a_truncated_file_names_the_tensor(write_gguf, tmp_path):
    write_gguf()
    file = tmp_path / "model.gguf"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model.gguf.*'MXFP4'.*truncated"):
        jax_fp4.load(file)


def test_a_big_endian_file_is_refused(write_gguf, tmp_path):
    write_gguf(endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="big-endian"):
        jax_fp4.load(tmp_path / "model.gguf")
