import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle
from jax_fp4._checkpoints.stored import Stored

COUNT = 12  # In the order of names, 10 would come before 2.


@pytest.fixture
def experts(tmp_path):
    arrays, values = {"mlp.shared_experts.0.up": np.ones(2, np.float32)}, []
    for i in range(COUNT):
        arrays[f"mlp.experts.{i}.up.weight"], w = oracle.random_fp4(i, (8, 64), "nvfp4")
        arrays[f"mlp.experts.{i}.up.input_scale"] = np.float32(i + 1)
        values.append(w)

    def load(**options):
        jax_fp4.save(tmp_path / "f", arrays)
        return jax_fp4.load(tmp_path / "f", **options)

    return load, arrays, np.stack(values)


def test_experts_stack_in_numerical_order_on_their_devices(experts):
    load, _, values = experts
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu")[:4])
    found = load(
        stack_experts=True,
        sharding=lambda name, shape: NamedSharding(mesh, P("x") if shape[0] == COUNT else P()),
    )
    w = found.pop("mlp.experts.up.weight")
    np.testing.assert_array_equal(oracle.values(w), values)
    assert [leaf.addressable_shards[0].data.shape[0] for leaf in jax.tree.leaves(w)] == [3, 3, 3]
    assert found.pop("mlp.experts.up.input_scale").tolist() == list(range(1, COUNT + 1))
    assert list(found) == ["mlp.shared_experts.0.up"]


def test_a_missing_or_unlike_expert_is_named(experts):
    load, arrays, _ = experts
    name = "mlp.experts.11.up.weight"
    del arrays[name]
    with pytest.raises(ValueError, match=f"'{name}' is missing"):
        load(stack_experts=True)
    assert len(load(stack_experts=True, exclude="weight")) == 2
    arrays[name] = np.ones((8, 64), np.float32)
    with pytest.raises(ValueError, match=f"'{name}' is float32 .*nvfp4"):
        load(stack_experts=True)
    arrays[name] = oracle.random_fp4(0, (8, 64), "nvfp4", "row")[0]
    with pytest.raises(ValueError, match=f"'{name}.data' is scaled unlike"):
        load(stack_experts=True)


def test_the_experts_of_one_shard_are_not_taken_for_all(tmp_path):
    shard = tmp_path / "model-00001-of-00002.safetensors"
    jax_fp4.save(shard, {f"mlp.experts.{i}.w": np.ones(2, np.float32) for i in range(2)})
    with pytest.raises(ValueError, match="one of several shards"):
        jax_fp4.load(shard, stack_experts=True)
    (tmp_path / "config.json").write_text('{"text_config": {"n_routed_experts": 3.0}}')
    with pytest.raises(ValueError, match=r"'mlp.experts.2.w' is missing"):
        jax_fp4.load(shard, stack_experts=True)
    (tmp_path / "config.json").write_text('{"num_local_experts": 2}')
    assert jax_fp4.load(shard, stack_experts=True)["mlp.experts.w"].shape == (2, 2)


def test_what_is_not_chosen_is_not_read(experts, monkeypatch):
    load, names, read = experts[0], [], Stored.read
    monkeypatch.setattr(Stored, "read", lambda tensor: names.append(tensor.name) or read(tensor))
    found = load(include=[r"\.3\.", "shared"], exclude=lambda name: name.endswith("weight"))
    assert (
        sorted(names) == list(found) == ["mlp.experts.3.up.input_scale", "mlp.shared_experts.0.up"]
    )
    with pytest.raises(ValueError, match="`include` 'down' matches none"):
        load(include="down")


def test_a_stack_is_on_the_host_once(tmp_path, monkeypatch):
    size = 1 << 18
    arrays = {
        f"{layer}.experts.{i}.w": np.zeros(size, np.uint8) for layer in "ab" for i in range(8)
    }
    jax_fp4.save(tmp_path / "f", arrays)
    monkeypatch.setattr(jax, "device_put", lambda array, device: array.size)
    jax_fp4.load(tmp_path / "f", stack_experts=True)
    tracemalloc.start()
    jax_fp4.load(tmp_path / "f", stack_experts=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 8 * size <= peak < 12 * size
