"""Orbax refuses a target that would misread the leaves, and old checkpoints still open."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4 import lora
from models.intercepting import normal

ocp = pytest.importorskip("orbax.checkpoint")

SQUARE = oracle.random_fp4(0, (32, 32), "nvfp4")[0]
UNSCALED = dataclasses.replace(SQUARE, global_scale=None)
ADAPTED = lora.Adapted(SQUARE, jnp.asarray(normal(32, 4)), jnp.asarray(normal(4, 32)), 0.5)


@pytest.fixture
def saved(tmp_path):
    """Saves a tree, and returns the function that restores it into a target."""
    with ocp.StandardCheckpointer() as checkpointer:

        def save(tree):
            checkpointer.save(tmp_path / "step", tree)
            checkpointer.wait_until_finished()
            return functools.partial(checkpointer.restore, tmp_path / "step")

        yield save


def assert_restores(restore, tree):
    got = restore(jax.tree.map(jnp.zeros_like, tree))
    jax.tree.map(np.testing.assert_array_equal, got, tree)


def alone(w):
    return jax_fp4.partition(w, include="lora_")[0]


@pytest.mark.parametrize(
    ("w", "other"),
    [
        (SQUARE, SQUARE.T),
        (SQUARE, dataclasses.replace(SQUARE, _k=30)),
        (SQUARE, UNSCALED),
        (UNSCALED, SQUARE),
        (ADAPTED, dataclasses.replace(ADAPTED, scale=2.0)),
        (alone(ADAPTED), alone(dataclasses.replace(ADAPTED, scale=2.0))),
    ],
    ids=[
        "axis",
        "padded K",
        "no global scale",
        "a global scale",
        "alpha",
        "alpha of adapters alone",
    ],
)
def test_a_target_that_would_misread_the_leaves_is_refused(saved, w, other):
    restore = saved({"w": w})
    assert_restores(restore, {"w": w})
    with pytest.raises(ValueError, match="do not match"):
        restore({"w": other})


@pytest.mark.parametrize("parts", [["input_scale"], ["rotation"], ["input_scale", "rotation"]])
def test_a_target_that_would_drop_part_of_a_transform_is_refused(saved, parts):
    given = normal(32), normal(16, 16), normal(32, seed=1)
    both = jax_fp4.Transformed(SQUARE, *map(jnp.asarray, given))
    one = dataclasses.replace(both, **dict.fromkeys(parts))
    restore = saved({"w": both, "other": one})
    assert_restores(restore, {"w": both, "other": one})
    with pytest.raises(ValueError, match="do not match"):
        restore({"w": one, "other": one})


def swapped_state(k=32, alpha=8):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = jax_fp4.nnx.quantize_model(nnx.Linear(k, 8, rngs=nnx.Rngs(0)), "nvfp4")
    if alpha:
        jax_fp4.nnx.add_lora(layer, rank=4, alpha=alpha, rngs=nnx.Rngs(1))
    return nnx.state(layer)


@pytest.mark.parametrize(
    ("own", "other"), [({}, {"alpha": 4}), ({"alpha": 0}, {"alpha": 0, "k": 30})]
)
def test_so_is_the_state_of_a_swapped_nnx_layer(saved, own, other):
    restore = saved(swapped_state(**own))
    assert_restores(restore, swapped_state(**own))
    with pytest.raises(ValueError, match="do not match"):
        restore(swapped_state(**other))


@pytest.mark.parametrize("labelled", [False, True])
def test_a_checkpoint_of_an_earlier_release_opens(saved, labelled):
    """The old tree is spelled out with the keys that those releases stored."""
    base = {name: getattr(SQUARE, name) for name in ("data", "scales", "global_scale")}
    old = {"base": base, "lora_a": ADAPTED.lora_a, "lora_b": ADAPTED.lora_b}
    if labelled:
        old = {"jax_fp4,nvfp4,plain,32x32,axis=-1,lora_scale=0_5": old}
    state = swapped_state()
    old_state = {name.partition(":")[0]: {"value": x[...]} for name, x in state.items()}
    restore = saved({"layers": [old], "nnx": old_state, "none": None})
    assert_restores(
        functools.partial(jax_fp4.restore_old, restore, labelled=labelled),
        {"layers": [ADAPTED], "nnx": state, "none": None},
    )
