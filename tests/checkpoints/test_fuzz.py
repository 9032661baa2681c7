"""A damaged checkpoint loads as well-formed arrays, or is refused with its path. Nothing else."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest

import jax_fp4

ROUNDS = 200
WRITTEN = Path(__file__).with_name("written")
VALUES = [None, True, -1, 0, 1, 2, 16, 2**63, 1.5, "", "U8", "F32", "nvfp4", "mxfp4", "\0"]
VALUES += [[], {}, [0], [-1], [[]], [2**62, 0], [1] * 70, {"weights": 1}]


def damage_bytes(rng, whole):
    damaged = bytearray(whole)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(damaged), 600) + 1)
        cut, added = rng.choice([(1, 1), (1, 1), (1, 1), (8, 8), (1, 0), (0, 1), (len(whole), 0)])
        damaged[at : at + cut] = rng.choice([rng.randbytes(added), b"\xff" * added, b"1" * added])
    return damaged


def damage_json(rng, value):
    """A copy with one value, at any depth, replaced or removed."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(damage_json(rng, json.loads(value)))
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(VALUES)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damage_json(rng, value[key])
    return value


def damage(rng, file, whole):
    if file.suffix == ".gguf" or rng.random() < 0.3:
        return damage_bytes(rng, whole)
    if file.suffix == ".json":
        return json.dumps(damage_json(rng, json.loads(whole))).encode()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.dumps(damage_json(rng, json.loads(whole[8:end]))).encode()
    return len(header).to_bytes(8, "little") + header + whole[end:]


def fuzz(path, folder, rounds=ROUNDS):
    rng = random.Random(0)
    files = {file: file.read_bytes() for file in sorted(folder.iterdir())}
    refused = 0
    for _ in range(rounds):
        file = rng.choice(list(files))
        file.write_bytes(damage(rng, file, files[file]))
        try:
            arrays = jax_fp4.load(path, progress=False)
        except (ValueError, FileNotFoundError) as error:
            assert str(folder) in str(error)
            refused += 1
        else:
            for array in arrays.values():
                assert len(array.shape) == array.ndim  # An FP4Array checks its leaves here.
        file.write_bytes(files[file])
    assert refused > rounds // 4


@pytest.mark.parametrize("scheme", ["modelopt", "ct_nvfp4", "quark", "gpt_oss"])
def test_sharded_checkpoints(checkpoint, scheme):
    folder = checkpoint(scheme).write(2)
    fuzz(folder, folder)


@pytest.mark.parametrize("writer", sorted(p.parent.name for p in WRITTEN.glob("*/values.npz")))
def test_other_dialects(tmp_path, writer):
    for file in (WRITTEN / writer).iterdir():
        if file.suffix != ".npz":
            (tmp_path / file.name).write_bytes(file.read_bytes())
    fuzz(tmp_path, tmp_path, ROUNDS // 4)


@pytest.mark.parametrize("version", [1, 2])
def test_saved_files(tmp_path, version):
    (tmp_path / "f").write_bytes(WRITTEN.with_name(f"version{version}.safetensors").read_bytes())
    fuzz(tmp_path / "f", tmp_path)


def test_gguf_files(tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "f.gguf", "llama")
    writer.add_array("names", ["a", "b"])
    writer.add_array("sizes", [1, 2])
    writer.add_uint16("split.count", 0)
    writer.add_tensor("w", np.ones((2, 17), np.uint8), raw_dtype=gguf.GGMLQuantizationType.MXFP4)
    writer.add_tensor("q", np.ones((1, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("b", np.ones(2, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    fuzz(tmp_path / "f.gguf", tmp_path)
