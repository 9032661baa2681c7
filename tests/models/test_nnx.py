import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

from jax_fp4.nnx import FP4Linear, add_lora, quantize_model  # noqa: E402


def init(key, shape, dtype):
    """Random numbers with nothing to compile."""
    return jnp.asarray(oracle.random_dense(len(shape), shape, dtype)[0])


RNGS = nnx.Rngs(0)
INIT = {"kernel_init": init, "bias_init": init, "rngs": RNGS}
LAYERS = {
    "linear": (lambda: nnx.Linear(40, 8, **INIT), (2, 3, 40)),
    "heads": (lambda: nnx.LinearGeneral(32, (2, 4), **INIT), (3, 32)),
    "batched": (
        lambda: nnx.LinearGeneral((4, 8), 5, axis=(-3, -1), batch_axis={0: 2}, **INIT),
        (2, 4, 3, 8),
    ),
    "einsum": (lambda: nnx.Einsum("...td,ndh->...nth", (2, 32, 4), (2, 4), **INIT), (2, 3, 32)),
    "table": (lambda: nnx.Einsum("td,vd->tv", (5, 32), **INIT), (3, 32)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_compute_what_flax_does_with_the_same_values(name):
    make, shape = LAYERS[name]
    dense, x = make(), oracle.random_dense(0, shape, np.float32)[0]
    layer = add_lora(quantize_model(dense, "mxfp4"), rank=2, alpha=1, rngs=RNGS)
    values = oracle.values(layer.kernel)
    assert np.linalg.norm(values - dense.kernel[...]) < 0.2 * np.linalg.norm(values)

    layer.lora_b[...] = init(None, layer.lora_b.shape, np.float32)
    spec = {"heads": "dr,rnh->dnh", "batched": "bijr,brn->bijn", "table": "dr,rv->vd"}
    update = np.einsum(spec.get(name, "...dr,...rn->...dn"), layer.lora_a[...], layer.lora_b[...])
    dense.kernel[...] = jnp.asarray(values + update / 2, jnp.float32)
    with jax.default_matmul_precision("highest"):
        got, want = jax.jit(lambda x: (layer(x), dense(x)))(x)
    np.testing.assert_allclose(got, want, atol=2e-3 * np.abs(want).max(), strict=True)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_attention_keeps_its_result_type(dtype):
    def run(x, quantized):
        model = nnx.MultiHeadAttention(2, 32, dtype=dtype, decode=False, rngs=nnx.Rngs(0))
        if quantized:
            quantize_model(model, "nvfp4", quantize_a="fp8")
            assert (model.query.kernel.axis, model.out.kernel.axis) == (-3, (-3, -2))
        return model(x)

    x = jax.ShapeDtypeStruct((1, 4, 32), jnp.bfloat16)
    assert jax.eval_shape(lambda x: run(x, True), x) == jax.eval_shape(lambda x: run(x, False), x)


class Model(nnx.Module):
    def __init__(self, head):
        shared = nnx.Linear(40, 8, **INIT)
        self.blocks, self.pair, self.head = nnx.List([shared]), nnx.data((shared, 1)), head


def test_shared_layers_stay_shared_and_an_error_changes_nothing():
    model = Model(nnx.Einsum("hd,hed->e", (2, 3, 16), **INIT))
    with pytest.raises(ValueError, match=r"at 'head': .* adjacent"):
        quantize_model(model, "mxfp4")
    assert type(model.blocks[0]) is nnx.Linear
    assert quantize_model(model, "mxfp4", exclude="head") is model
    assert isinstance(model.blocks[0], FP4Linear)
    assert model.pair[0] is model.blocks[0]
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 2  # One bias, and the head.


def test_a_layer_with_its_own_call_is_not_swapped_silently():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.raises(ValueError, match="Doubled has its own"):
        quantize_model(Model(Doubled(32, 4, **INIT)), "mxfp4")


def test_layers_stacked_on_an_inner_axis_are_refused():
    stack = nnx.Linear(32, 8, **INIT)
    stack.kernel = nnx.Param(jnp.zeros((32, 2, 8)))
    with pytest.raises(ValueError, match=r"\(32, 8\) are stacked as \(32, 2, 8\)"):
        quantize_model(stack, "mxfp4")


def test_a_layer_whose_kernel_is_normalised_stays_dense():
    model = Model(nnx.WeightNorm(nnx.Linear(32, 4, **INIT), rngs=RNGS))
    with pytest.warns(UserWarning, match="These stay dense:\n  head/layer_instance$"):
        quantize_model(model, "mxfp4")
    assert type(model.head.layer_instance) is nnx.Linear


def test_assign_sets_batch_statistics():
    arrays = {name: np.full(4, i) for i, name in enumerate(("scale", "bias", "mean", "var"))}
    norm = jax_fp4.assign(nnx.eval_shape(lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0))), arrays)
    np.testing.assert_array_equal(norm.var[...], arrays["var"])


def test_adapters_of_a_model_that_is_no_pytree_save_load_and_merge(tmp_path):
    class Opaque(nnx.Module, pytree=False):
        def __init__(self):
            self.layers = [nnx.Linear(40, 8, **INIT)]

    base = quantize_model(Opaque(), "mxfp4")
    (layer,) = (tuned := add_lora(nnx.clone(base), rank=2, rngs=RNGS)).layers
    layer.lora_b[...] = init(None, (2, 8), np.float32)
    jax_fp4.lora.save(tmp_path, tuned)
    merged = jax_fp4.lora.merge(jax_fp4.lora.load(tmp_path, base))
    want = oracle.values(layer.kernel) + np.asarray(layer.lora_a[...]) @ np.asarray(
        layer.lora_b[...]
    )
    np.testing.assert_allclose(merged.layers[0].kernel[...], want, 1e-5, 1e-6)
    assert base.layers[0].lora_a is None


def test_lora_trains_stacked_layers_and_nothing_else():
    optax = pytest.importorskip("optax")
    stack = nnx.Linear(32, 32, use_bias=False, **INIT)
    stack.kernel = nnx.Param(init(None, (2, 32, 32), np.float32) / 8)
    model = add_lora(quantize_model(stack, "mxfp4"), rank=8, rngs=RNGS)
    optimizer = nnx.Optimizer(model, optax.adamw(2e-2), wrt=nnx.LoRAParam)
    x, before = oracle.random_dense(0, (4, 32), np.float32)[0], oracle.values(model.kernel)

    def loss(model):
        run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return jnp.square(run(x, model) - x).mean()

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
        optimizer.update(model, gradients)
        return value

    losses = [float(step(model, optimizer)) for _ in range(40)]
    assert losses[-1] < 0.1 * losses[0]
    np.testing.assert_array_equal(oracle.values(model.kernel), before)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharding_and_its_annotations_are_kept(axis_type):
    if len(jax.devices("cpu")) < 2:
        pytest.skip("needs two devices")
    mesh = jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices("cpu")[:2])
    x = oracle.random_dense(0, (3, 64), np.float32)[0]
    with jax.set_mesh(mesh):
        metadata = {"out_sharding": ("model", None)}
        options = {**INIT, "rngs": nnx.Rngs(0)}
        layer = quantize_model(nnx.Linear(64, 8, kernel_metadata=metadata, **options), "mxfp4")
        specs = nnx.get_partition_spec(nnx.state(layer))
        assert specs["scales"].get_value() == layer.scales.sharding.spec == P(None, "model")
        add_lora(layer, rank=2, rngs=nnx.Rngs(0))
        y = nnx.jit(lambda layer, x: layer(x))(layer, jax.device_put(x, P(None, "model")))
    oracle.assert_product(y, x, oracle.values(layer.kernel), bias=layer.bias[...])


def test_other_variables_are_kept_and_adapters_and_bare_weights_are_named():
    def make(**extra):
        model = nnx.Sequential(nnx.Linear(32, 8, **INIT))
        model.experts = nnx.Param(jnp.ones((2, 32, 8)))
        for name, value in extra.items():
            setattr(model.layers[0], name, value)
        return model

    gain = nnx.Param(jnp.ones(3))
    with pytest.warns(UserWarning, match="These stay dense:\n  experts$"):
        model = quantize_model(make(gain=gain), "mxfp4")
    assert nnx.state(model, nnx.Param)["layers"][0]["gain"].shape == (3,)
    assert model.layers[0].gain is gain
    rows = [row.split()[0] for row in jax_fp4.summary(model).splitlines()[2:]]
    assert rows == ["experts/value", "layers/0/kernel", "vectors", "total"]
    with pytest.raises(ValueError, match="'kernel_lora_a', an adapter"):
        quantize_model(make(kernel_lora_a=gain), "mxfp4", exclude="experts")


def test_from_a_checkpoint_through_adapters_to_a_merged_model(tmp_path):
    def make():
        return nnx.Sequential(nnx.LinearGeneral(32, (2, 4), rngs=nnx.Rngs(0)))

    (w, values), x = oracle.random_fp4(0, (8, 32), "nvfp4"), init(None, (3, 32), np.float32)
    arrays = {"q.weight": w, "q.bias": np.arange(8.0)}
    names = {".*kernel": ("q.weight", lambda w: w.T), ".*bias": "q.bias"}
    base = jax_fp4.assign(nnx.eval_shape(make), arrays, names)
    tuned = add_lora(nnx.clone(base), rank=2, alpha=4, rngs=RNGS)
    (layer,) = tuned.layers
    layer.lora_b[...] = init(None, (2, 2, 4), np.float32)
    want = values.T + 2 * np.asarray(layer.lora_a[...]) @ np.reshape(layer.lora_b[...], (2, 8))

    jax_fp4.lora.save(tmp_path, tuned, names)
    loaded = jax_fp4.lora.load(tmp_path, base, names)
    merged = jax_fp4.lora.merge(loaded)
    assert (base.layers[0].lora_a, type(merged.layers[0])) == (None, nnx.LinearGeneral)
    with pytest.raises(ValueError, match="not its state"):
        jax_fp4.lora.merge(nnx.state(loaded))
    for model in loaded, merged:
        y = nnx.jit(lambda model: model(x))(model)
        oracle.assert_product(y.reshape(3, 8), np.asarray(x), want, 2e-3, arrays["q.bias"])


def test_a_model_that_holds_an_fp4_array_prints():
    model = nnx.Linear(32, 8, **INIT)
    small = jax_fp4.quantize_for(lambda m, x: m(x), model, jnp.ones((1, 32)), format="nvfp4")
    assert "FP4Array(nvfp4" in str(small)


def test_a_transformed_kernel_and_an_adapter_on_a_layer_that_stayed_dense():
    model = nnx.Sequential(nnx.Linear(32, 8, **INIT), nnx.Linear(8, 4, **INIT))
    (base, values), scale = oracle.random_fp4(0, (8, 32), "nvfp4"), np.linspace(1, 2, 32)
    arrays = {"w": jax_fp4.Transformed(base, scale, input_offset=scale).T}
    jax_fp4.assign(model, arrays, {"layers/0/kernel": "w", ".*": None})
    (first, last), x = model.layers, oracle.random_dense(0, (3, 32), np.float32)[0]
    adapted = add_lora(model, rank=2, rngs=RNGS, include="layers/1").layers[1]
    adapted.lora_b[...] += 1
    kernel = np.float64(last.kernel[...]) + np.float64(adapted.lora_a[...]).sum(1, keepdims=True)
    want = ((x * scale) @ values.T + np.float64(first.bias[...])) @ kernel + last.bias[...]
    with jax.default_matmul_precision("highest"):
        for each in model, jax_fp4.lora.merge(model):
            np.testing.assert_allclose(each(x), want, atol=1e-3 * np.abs(want).max())
    assert first.lora_a is None and type(jax_fp4.lora.merge(model).layers[1]) is nnx.Linear


def test_routers_stay_dense_and_a_layers_own_options_are_kept_or_refused():
    def make(**options):
        sizes = {"router": 4, "gate": 4, "mlp_gate": 64}
        layers = {name: nnx.Linear(32, n, **INIT, **options) for name, n in sizes.items()}
        return nnx.Dict(block=nnx.Dict(layers))

    def dense(model):
        return {name for name, layer in model["block"].items() if type(layer) is nnx.Linear}

    assert dense(quantize_model(make(), "mxfp4", include="block")) == {"router", "gate"}
    assert dense(quantize_model(make(), "mxfp4", include="mlp|router")) == {"gate"}
    layer = quantize_model(make(precision="highest"), "mxfp4")["block"]["mlp_gate"]
    assert "exact=True" in str(jax.make_jaxpr(layer.__call__)(jnp.ones((2, 32))))
    with pytest.raises(ValueError, match="its own `promote_dtype`"):
        quantize_model(make(promote_dtype=lambda xs, **_: xs), "mxfp4")


@pytest.mark.parametrize("step", ["quantize_model", "add_lora"])
def test_kernels_that_were_quantised_by_tracing_are_kept_and_can_be_prepared(step):
    x = jax.random.normal(jax.random.key(0), (3, 64))
    dense = nnx.Sequential(nnx.Linear(64, 8, rngs=nnx.Rngs(0)))
    model = jax_fp4.quantize_for(lambda m, x: m(x), dense, x, format="mxfp4")
    kernel = model.layers[0].kernel.get_value()
    if step == "add_lora":
        jax_fp4.nnx.add_lora(model, rank=2, rngs=nnx.Rngs(1))
        model.layers[0].lora_b[...] += 1
    else:
        jax_fp4.nnx.quantize_model(model, "mxfp4")
    want = x @ oracle.values(kernel).astype(np.float32)
    if step == "add_lora":
        want += (x @ model.layers[0].lora_a[...]).sum(1, keepdims=True)
    prepared = jax_fp4.prepare(model, target="sm_100")
    assert (model.layers[0].kernel.layout, prepared.layers[0].kernel.layout) == ("plain", "blocked")
    for each in model, prepared:
        np.testing.assert_allclose(each(x), want, atol=1e-5)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_swapped_model_takes_a_saved_one(adapted, tmp_path):
    def made(seed):
        layer = nnx.Linear(64, 8, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(seed))
        model = jax_fp4.nnx.quantize_model(nnx.Sequential(layer), "nvfp4")
        if adapted:
            jax_fp4.nnx.add_lora(model, rank=2, rngs=nnx.Rngs(seed)).layers[0].lora_b[...] += 1
        return model

    saved, x = made(0), jnp.ones((3, 64))
    jax_fp4.save(tmp_path / "model.safetensors", saved)
    restored = jax_fp4.assign(made(1), jax_fp4.load(tmp_path / "model.safetensors"))
    np.testing.assert_array_equal(restored(x), saved(x))
