import numpy as np
import pytest

import jax_fp4
import oracle

gguf = pytest.importorskip("gguf")
KINDS = gguf.GGMLQuantizationType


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
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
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
