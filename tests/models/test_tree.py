import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle
from jax_fp4 import FP4Array, lora

X = oracle.random_dense(0, (32, 32), np.float32)[0]
PARAMS = {"embed": X, "layers": [{"up": X, "bias": X[0], "out": X}], "steps": np.ones((2, 2), int)}


def axes(**options):
    tree = jax.eval_shape(lambda: jax_fp4.quantize_tree(PARAMS, "mxfp4", **options))
    named = {"embed": tree["embed"], "steps": tree["steps"], **tree["layers"][0]}
    return {name: w.axis for name, w in named.items() if isinstance(w, FP4Array)}


def test_weights_are_chosen_by_path():
    assert axes() == {"embed": -2, "up": -2, "out": -2}
    assert axes(include="layers/0", exclude=lambda path: path.endswith("out")) == {"up": -2}
    assert axes(include=["embed", "up"], axis=1) == {"embed": -1, "up": -1}
    assert axes(axis={"up": 0, "layers": -1}) == {"embed": -2, "up": -2, "out": -1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "mlp"}, "`include` 'mlp' matches none .* 'layers/0/up'"),
        ({"exclude": ["embed", "head"]}, "`exclude` 'head' matches none"),
        ({"exclude": "."}, "leaves none"),
        ({"include": "*.kernel"}, "regular expressions"),
        ({"axis": {"down": 0}}, "`axis` 'down' matches none"),
        ({"axis": {"up": 2}}, "at 'layers/0/up': .* axis=2"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        axes(**options)


def test_values_and_sharding_are_kept():
    devices = jax.devices("cpu")[:2]
    mesh = jax.make_mesh((len(devices),), ("n",), (AxisType.Auto,), devices=devices)
    params = {"w": jax.device_put(X, NamedSharding(mesh, P(None, "n")))}
    w = jax_fp4.quantize_tree(params, "mxfp4", scale_rule="even")["w"]
    assert w.scales.sharding == NamedSharding(mesh, P("n", None))
    np.testing.assert_array_equal(oracle.values(w), oracle.quantized(X.T, "mxfp4", "even").T)


def test_partition_freezes_all_of_an_fp4_array():
    w, _ = oracle.random_fp4(0, (8, 32), "nvfp4")
    params = {"w": w, "gain": X[0], "bias": X[1], "step": np.int32(3), "unused": None}
    trainable, frozen = jax_fp4.partition(params, exclude="gain")
    assert [name for name, leaf in trainable.items() if leaf is not None] == ["bias"]
    assert all(leaf is params[name] for name, leaf in jax_fp4.combine(trainable, frozen).items())


@pytest.mark.parametrize("torch_style", [False, True])
def test_lora_gradients_are_those_of_the_dense_sum(torch_style):
    w, values = oracle.random_fp4(0, (2, 24, 32), "nvfp4")
    params = lora.add({"w": w if torch_style else w.mT}, rank=3, alpha=6, key=jax.random.key(0))
    adapters, frozen = jax_fp4.partition(params, include="lora_")
    a, zero = jax.tree.leaves(adapters)
    assert (a.shape, zero.shape, zero.any()) == ((2, 32, 3), (2, 3, 24), False)
    assert "LoRA of rank 3" in jax_fp4.summary(adapters) and adapters["w"].batch_rank == 1
    b = oracle.random_dense(1, zero.shape, np.float32)[0]
    adapters = jax.tree.unflatten(jax.tree.structure(adapters), [a, b])

    def forward(adapters):
        stack = jax_fp4.combine(adapters, frozen)["w"]
        y = jax.lax.map(lambda w: X @ (w.T if torch_style else w), stack)
        return y.sum(), (y, lora.merge(stack))

    with jax.default_matmul_precision("highest"):
        gradients, (y, merged) = jax.jit(jax.grad(forward, has_aux=True))(adapters)
    a = np.asarray(a, np.float64)
    dense = values.mT + 2 * a @ b
    oracle.assert_product(y, X, dense, 1e-3)
    np.testing.assert_allclose(merged, dense.mT if torch_style else dense, atol=1e-5)
    pulled = 2 * X.T.astype(np.float64) @ np.ones((32, 24))
    oracle.assert_product(gradients["w"].lora_a, pulled, b.mT, 1e-4)
    oracle.assert_product(gradients["w"].lora_b, a.mT, pulled, 1e-4)


def test_lora_names_the_mistake():
    key, heads = (
        jax.random.key(0),
        jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones((32, 2, 4)), "mxfp4", axis=0)),
    )
    for params, rank, message in [
        (PARAMS, 2, "found no FP4Arrays"),
        ({"q": jax.eval_shape(lambda w: w[:, 0, 0], heads)}, 2, "'q'.*not a matrix.*`exclude`"),
        ({"q": heads}, 0, "`rank`"),
    ]:
        with pytest.raises(ValueError, match=message):
            lora.add(params, rank=rank, key=key)
