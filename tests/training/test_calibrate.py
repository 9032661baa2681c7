"""`calibrate`, judged by the error of products on inputs that it has not seen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4._models import calibration, gptq, hessians, input_transform, rounding
from jax_fp4._models.intercept.uses import Blocking

K, N = 40, 64  # K ends inside a block.


def correlated(seed, rows):
    """Inputs that lie near a subspace, which the seed picks. More rows extend the same draw."""
    rng = np.random.default_rng(seed)
    mix = rng.standard_normal((K, K)) * np.geomspace(1, 1e-4, K)[:, None]
    return (rng.standard_normal((rows, K)) @ mix).astype(np.float32)


def weights(*stack):
    return oracle.random_dense(0, (*stack, N, K), np.float32)[0].mT


def share_of_error(x, fitted, w, format):
    """The error of `x @ fitted`, as a share of that under the best rule that sees no inputs."""
    blind = oracle.quantized(w.T, format, "mse").T
    return np.linalg.norm(x @ (fitted - w)) / np.linalg.norm(x @ (blind - w))


def test_each_scanned_layer_and_expert_is_fitted_to_its_own_inputs():
    sizes = np.array([300, 0, 2, 700], np.int32)
    inputs = [[correlated(4 * layer + g, 2000) for g in range(4)] for layer in range(2)]
    xs = np.stack(
        [np.concatenate([x[:n] for x, n in zip(row, sizes, strict=True)]) for row in inputs]
    )

    def model(params, xs, label):
        assert label == {"unhashable"}
        layer = jax.checkpoint(lambda _, pair: (None, jax.lax.ragged_dot(*pair, sizes)))
        return jax.lax.scan(layer, None, (xs, params["experts"]))[1] + params["bias"]

    params = {"experts": weights(2, 4), "bias": np.zeros(N, np.float32)}
    options = {"format": "nvfp4", "activation_scales": True, "max_bytes": 3 * 4 * K * K}
    got, scales = jax_fp4.calibrate(model, params, iter([(xs, {"unhashable"})]), **options)
    assert got["bias"] is params["bias"]
    fitted = oracle.values(got["experts"])
    for layer, g in np.ndindex(2, 4):
        unseen, w = inputs[layer][g][1000:], params["experts"][layer, g]
        share = share_of_error(unseen, fitted[layer, g], w, "nvfp4")
        assert share < (0.7 if sizes[g] > K else 1.1)
        if sizes[g]:
            largest = np.abs(inputs[layer][g][: sizes[g]]).max()
            assert scales["experts"][layer, g] == largest / np.float32(2688)
    assert (scales["experts"][:, 1] == scales["experts"].max()).all()


def pool_after(model, w, blocking, slots, x):
    sizes = {K: max(slots) + 1}
    accumulator = hessians.Accumulator(model, {"w": w}, {"w": blocking}, sizes, 0, [x])
    accumulator.add({"w": np.array(slots)}, [x])
    return jax.tree.map(lambda ref: ref[...], accumulator.pools[K])


def test_shards_add_up_to_the_same_hessian():
    mesh, x = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), correlated(0, 64)
    specs = {"in_specs": (jax.P(), jax.P("x")), "out_specs": jax.P("x")}
    model = jax.shard_map(lambda p, x: x @ p["w"], mesh=mesh, **specs)
    pool = pool_after(model, weights(), Blocking((K, N), (0,), ()), [1], x)
    oracle.assert_product(pool.hessians[1], np.float64(x.T), np.float64(x), 2e-3)
    assert pool.tokens.tolist() == [0, 64]


@pytest.mark.parametrize("constrained", [True, False])
def test_the_hessians_lie_on_the_devices_that_the_model_runs_on(constrained):
    def model(params, x):
        return (jax.lax.with_sharding_constraint(x, by_rows) if constrained else x) @ params["w"]

    mesh, x = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), correlated(0, 64)
    by_rows = jax.NamedSharding(mesh, jax.P("x"))
    given = x if constrained else jax.device_put(x, jax.devices()[1])
    pool = pool_after(model, weights(), Blocking((K, N), (0,), ()), [0], given)
    oracle.assert_product(pool.hessians[0], np.float64(x.T), np.float64(x), 2e-3)


def test_gathered_experts_that_one_product_sums_over_get_their_own_hessians():
    def model(params, x):
        return jnp.einsum("btek,tekn->btn", x, params["w"][ids])

    x = correlated(0, 32).reshape(2, 8, 2, K)
    ids = np.random.default_rng(0).integers(3, size=(8, 2))
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
    pool = pool_after(model, weights(3), Blocking((3, K, N), (1,), (0,)), [0, 1, 2], sharded)
    for expert, hessian in enumerate(np.asarray(pool.hessians)):
        own = np.float64(x[:, ids == expert]).reshape(-1, K)
        oracle.assert_product(hessian, own.T, own, 2e-3)


@pytest.mark.parametrize(
    ("shape", "axes"), [((1, N), (0,)), ((K, 1), (0,)), ((1, K, N), (0, 1)), ((2, K, N), (1,))]
)
def test_the_result_has_the_structure_that_quantize_for_gives(shape, axes):
    def model(w):
        return jnp.tensordot(jnp.ones([shape[i] for i in axes]), w, ([*range(len(axes))], axes))

    def restored(w):
        blocking = Blocking(shape, axes, ())
        return blocking.restore(jax_fp4.quantize(blocking.matrices(w), "nvfp4", axis=1))

    w = jax.ShapeDtypeStruct(shape, np.float32)
    got, want = (
        jax.eval_shape(restored, w),
        jax_fp4.quantize_for(model, w, format="nvfp4", include=""),
    )
    assert jax.tree.flatten(got) == jax.tree.flatten(want)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_transforms_for_fp4_activations_with_outlier_channels(format):
    def model(p, xs):
        def layer(_, pair):
            x, w = pair
            return None, jnp.concatenate([x @ w["q"], x @ w["k"]], -1)

        return jax.lax.scan(layer, None, (xs, p))[1]

    rng, sizes = np.random.default_rng(0), np.ones((2, 1, 64), np.float32)
    sizes[0, 0, ::13] = sizes[1, 0, 5::17] = 30  # Each layer has its own.
    seen, unseen = rng.standard_normal((2, 2, 300, 64), np.float32) * sizes
    params = {name: rng.standard_normal((2, 64, 8), np.float32) / sizes.mT for name in "qk"}
    fitted, scales = jax_fp4.calibrate(
        model, params, [(seen,)], format=format, quantize_a=format, activation_scales=True
    )
    np.testing.assert_array_equal(fitted["q"].input_scale, fitted["k"].input_scale)

    def errors(small, quantize_a):
        got = jax.jit(jax_fp4.intercept(model, quantize_a=quantize_a))(small, unseen)
        return np.linalg.norm(got - model(params, unseen), axis=(1, 2))

    plain = errors(jax_fp4.quantize_tree(params, format), format)
    assert (errors(fitted, format) < 0.5 * plain).all() and (
        errors(fitted, scales) < 0.5 * plain
    ).all()


@pytest.mark.parametrize("mean", [0, 20])
def test_inputs_are_centred_if_they_have_a_mean(mean):
    rng = np.random.default_rng(0)
    means = np.float32(mean * rng.standard_normal(64))
    seen, unseen = rng.standard_normal((2, 600, 64), np.float32) + means
    seen[::3], seen[1, 0] = 0, 1e4  # Padding, and one token with a huge first channel.
    w = rng.standard_normal((64, 32), np.float32)
    options = {"format": "nvfp4", "quantize_a": "nvfp4", "activation_scales": True}
    fitted, scales = jax_fp4.calibrate(lambda p, x: x @ p["w"], {"w": w}, [(seen,)], **options)
    if not mean:
        assert getattr(fitted["w"], "input_offset", None) is None
        return
    offset = fitted["w"].input_offset
    np.testing.assert_allclose(offset[1:], means[1:], atol=1)
    assert abs(offset[0]) < abs(means[0]) + 1  # The plain mean would be 25 higher.
    plain = oracle.quantized(unseen, "nvfp4", "nearest") @ oracle.quantized(w.T, "nvfp4", "mse").T
    for quantize_a in "nvfp4", scales:
        got = jax_fp4.intercept(lambda p, x: x @ p["w"], quantize_a=quantize_a)(fitted, unseen)
        assert np.linalg.norm(got - unseen @ w) < 0.4 * np.linalg.norm(plain - unseen @ w)


def test_the_weights_cancel_rounding_errors_that_other_channels_reveal():
    rng = np.random.default_rng(0)
    seen, unseen = rng.standard_normal((2, 2000, 256), np.float32)
    for x in seen, unseen:  # Each block has one copy of the same outlier, in a size of its own.
        x[:, ::16] = 100 * x[:, :1] * np.linspace(1, 2, 16)
    w = np.zeros((256, 8), np.float32)
    w[0] = 1  # The product reads only one copy.
    options = {"format": "nvfp4", "quantize_a": "nvfp4"}
    fitted = jax_fp4.calibrate(lambda w, x: x @ w, w, [(seen,)], **options)
    got = jax_fp4.matmul(unseen, fitted, quantize_a="nvfp4")
    plain = oracle.quantized(unseen, "nvfp4", "nearest") @ w
    assert np.linalg.norm(got - unseen @ w) < 0.6 * np.linalg.norm(plain - unseen @ w)


def test_the_gain_undoes_a_shrinkage_and_spares_the_offset():
    rng = np.random.default_rng(0)
    offset, w = 5 * rng.standard_normal(K, np.float32), weights().T
    centred = rng.standard_normal((512, K), np.float32)
    x, transform = centred + offset, input_transform.Transform(np.ones(K), np.eye(1), offset)
    inputs, squares = rounding.Inputs(x.T @ x, 512, x.sum(0), x), np.square(centred).sum(0)
    fitted = rounding._with_gain(w, transform, inputs, squares, errors=-0.2 * centred)
    error = (0.8 * centred + offset) @ fitted.T - x @ w.T
    assert np.linalg.norm(error) < 0.25 * np.linalg.norm(0.2 * centred @ w.T)


def test_experts_with_few_tokens_are_not_harmed_by_their_transforms():
    def model(w, x, sizes):
        return jax.lax.ragged_dot(x, w, sizes)

    format, rng = "mxfp4", np.random.default_rng(0)
    sizes = np.array([0, 1, 3, 20, 100], np.int32)
    loud = np.where(np.arange(128) % 13 == 0, 20, 1).astype(np.float32)
    seen, unseen = (rng.standard_normal((n, 128), np.float32) * loud for n in (sizes.sum(), 200))
    w = rng.standard_normal((5, 128, 32), np.float32)
    fitted = jax_fp4.calibrate(model, w, [(seen, sizes)], format=format, quantize_a=format)
    for i in range(5):
        errors = [
            np.linalg.norm(jax_fp4.matmul(unseen, own, quantize_a=format) - unseen @ w[i])
            for own in (fitted[i], jax_fp4.quantize(w[i], format, axis=0))
        ]
        assert errors[0] < 1.1 * errors[1]


def test_results_are_committed_to_a_device_only_if_the_dense_weights_were():
    def leaves(w):
        options = {"format": "nvfp4", "quantize_a": "nvfp4", "activation_scales": True}
        batches = [(correlated(0, 64),)]
        return jax.tree.leaves(jax_fp4.calibrate(lambda w, x: x @ w, w, batches, **options))

    assert not any(x.committed for x in leaves(jnp.asarray(weights())))
    second = jax.devices()[1]
    assert all(x.devices() == {second} for x in leaves(jax.device_put(weights(), second)))


def test_sharded_stacks_get_the_transforms_of_unsharded_ones():
    def model(w, x):
        return jax.lax.scan(lambda _, own: (None, jnp.tanh(x @ own)), None, w)[1]

    kinds = (jax.sharding.AxisType.Explicit,) * 2
    rng, mesh = np.random.default_rng(0), jax.make_mesh((2, 2), ("x", "y"), kinds)
    x = rng.standard_normal((256, 64), np.float32) * np.where(np.arange(64) % 13, 1, 9).astype("f4")
    w = rng.standard_normal((2, 64, 32), np.float32) / 50
    options = {"format": "mxfp4", "quantize_a": "mxfp4"}
    whole = jax_fp4.calibrate(model, w, [(x,)], **options)
    with jax.set_mesh(mesh):
        by_rows, by_columns = jax.device_put((x, w), (jax.P("x"), jax.P(None, None, "y")))
        fitted = jax_fp4.calibrate(model, by_columns, [(by_rows,)], **options)
        got = jax.jit(jax_fp4.intercept(model, quantize_a="mxfp4"))(fitted, by_rows)
    assert fitted.base.data.sharding.spec[1] == "y"
    np.testing.assert_allclose(fitted.input_scale, whole.input_scale, 1e-4)
    want = np.asarray(jax_fp4.intercept(model, quantize_a="mxfp4")(whole, x))
    assert np.linalg.norm(np.asarray(got) - want) < 0.1 * np.linalg.norm(want - model(w, x))


def test_layers_in_a_python_loop_are_fitted_alike_in_one_pass_or_many():
    @jax.jit
    def model(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w)[:, :K]
        return x

    layers, batches = list(weights(3) / 8), [(correlated(0, 50),), (correlated(1, 50),)]
    formats = {"1": "mxfp4", "": "nvfp4"}
    one, many = (
        jax_fp4.calibrate(model, layers, batches, format=formats, max_bytes=n) for n in (None, 1)
    )
    assert [w.format for w in one] == ["nvfp4", "mxfp4", "nvfp4"]
    jax.tree.map(np.testing.assert_array_equal, one, many)


def test_shards_that_cut_a_block_are_refused_before_the_model_runs():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    params = {"w": jax.device_put(weights(), jax.NamedSharding(mesh, jax.P("x")))}
    model, batches = lambda p, x: jnp.log(x) @ p["w"], [(-np.ones((2, K), np.float32),)]
    with pytest.raises(ValueError, match=r"at 'w': .* cannot be cut"):
        jax_fp4.calibrate(model, params, batches, format="mxfp4")


def test_degenerate_hessians_give_sound_weights():
    fit, w, x = jax.jit(gptq.fit, static_argnames="format"), weights(), correlated(0, 500)
    dead, loud = x * (np.arange(K) % 3 > 0), x * np.where(np.arange(K) == 5, 1e6, 1)
    for seen in 0 * x, dead, loud, x[:1].repeat(500, 0), x * 1e-15, x * 1e15:
        hessian = (seen.T @ seen).astype(np.float32)
        data, scales, _ = fit(w.T, hessian, np.float32(seen.any(1).sum()), "mxfp4")
        fitted = oracle.decode(data, scales, "mxfp4")
        assert not fitted[:, K:].any()
        # A block's scale serves its loud channel alone, even if that clips the others.
        assert share_of_error(np.eye(K), fitted[:, :K].T, w, "mxfp4") < 1.5 + (seen is loud)
        assert not seen.any() or share_of_error(np.float64(seen), fitted[:, :K].T, w, "mxfp4") < 1


def test_a_deeper_model_takes_more_passes_and_no_more_memory():
    def planned(layers):
        shapes = {"up": (layers, 4096, 14336), "down": (layers, 14336, 4096)}
        blockings = {name: Blocking(shape, (1,), (0,)) for name, shape in shapes.items()}
        return calibration._plan(blockings, 0, 16 * 14336**2)

    for layers in 8, 80:
        slots, passes = planned(layers)
        assert sum(count * k * k for k, count in slots.items()) < 5.5 * 14336**2
        assert (sum(tables["down"] >= 0 for tables in passes) == 1).all()


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "`batches` is empty"),
        (None, "`batches` is NoneType"),
        ([np.ones((2, K))], r"`batches\[0\]` is ndarray.*tuples"),
        ([(np.ones((2, K)),), (np.full((2, K), np.inf),)], r"`batches\[1\]` is not finite"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_fp4.calibrate(lambda w, x: x @ w, weights(), batches, format="nvfp4")


def test_a_model_that_makes_nan_is_refused_with_the_weights_name():
    model, params = lambda p, x: jnp.log(x) @ p["w"], {"w": weights()}
    with pytest.raises(ValueError, match="inputs of 'w' are not finite"):
        jax_fp4.calibrate(model, params, [(-np.ones((2, K), np.float32),)], format="mxfp4")
