"""Sharded products give the one-device result, and move only what they must."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
both_modes = pytest.mark.parametrize("mode", ["auto", "explicit"])
matmul32 = functools.partial(jax_fp4.matmul, out_dtype=jnp.float32)
TF32 = 1e-5 if jax.default_backend() == "cpu" else 1e-3
MODES = {
    "auto": (AxisType.Auto,) * 2,
    "explicit": (AxisType.Explicit,) * 2,
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(mode):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=MODES[mode])


def place(mesh, x, *spec):
    sharding = NamedSharding(mesh, P(*spec))
    if isinstance(x, jax_fp4.FP4Array):
        sharding = jax_fp4.shardings(x, sharding)
    return jax.device_put(jax.tree.map(np.asarray, x), sharding)


def run(mesh, f, *args):
    """The result, and each collective of the compiled program with the dtype that it moves."""
    with jax.set_mesh(mesh):
        compiled = jax.jit(f).lower(*args).compile()
        result = compiled(*args)
    pattern = r"= \(?(\w+)\[.*? (all-\w+|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return result, sorted((name, dtype) for dtype, name in re.findall(pattern, compiled.as_text()))


@pytest.mark.parametrize(
    "mode,layout,n,k",
    [("auto", "plain", 6, 40), ("explicit", "blocked", 256, 96), ("auto", "aiter", 512, 64)],
)
def test_batch_and_columns_shard_without_communication(mode, layout, n, k):
    mesh, format = make_mesh(mode), "mxfp4" if layout == "aiter" else "nvfp4"
    x, xv = oracle.random_dense(0, (4, 3, k))
    w, wv = oracle.random_fp4(1, (n, k), format, "row", layout)
    bias = np.arange(n, dtype=np.float32)
    args = place(mesh, x, "data"), place(mesh, w.T, None, "model"), place(mesh, bias, "model")
    y, moved = run(mesh, lambda x, w, bias: matmul32(x, w, bias=bias), *args)
    oracle.assert_product(y, xv, wv.T, bias=bias)
    assert moved == []
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, P("data", None, "model")), 3)


@pytest.mark.parametrize("mode", MODES)
def test_k_shards_with_one_float32_sum_before_the_bias(mode):
    mesh = make_mesh(mode)
    # Each half sums to a value that bfloat16 cannot hold.
    x = np.ones((2, 1024), jnp.bfloat16)
    x[:, 0], x[:, 512:] = 2, -1
    w = jax_fp4.FP4Array.from_parts(
        np.full((8, 512), 0x22, "u1"), np.full((8, 32), 127, "u1"), "mxfp4"
    ).T
    args = place(mesh, x, "data", "model"), place(mesh, w, "model")
    y, moved = run(mesh, lambda x, w: jax_fp4.matmul(x, w, bias=jnp.full(8, 0.5)), *args)
    np.testing.assert_array_equal(np.asarray(y, np.float32), np.full((2, 8), 1.5))
    assert moved == [("all-reduce", "f32")]


@both_modes
def test_fsdp_gathers_packed_bytes_in_both_passes(mode):
    mesh = make_mesh(mode)
    x, xv = oracle.random_dense(0, (256, 64), np.float32)
    w, wv = oracle.random_fp4(1, (24, 64), "nvfp4")

    def both(x, w):
        y, pull = jax.vjp(lambda x: x @ w, x)
        return y, pull(y)[0]

    (y, dx), moved = run(mesh, both, place(mesh, x, "data"), place(mesh, w.T, "data"))
    oracle.assert_product(y, xv, wv.T, TF32)
    oracle.assert_product(dx, np.asarray(y, np.float64), wv, TF32)
    assert set(moved) == {("all-gather", "u8")}


@both_modes
def test_tensor_parallel_mlp_and_its_gradients(mode):
    mesh = make_mesh(mode)
    x, xv = oracle.random_dense(0, (4, 32), np.float32)
    (up, upv), (down, downv) = (
        oracle.random_fp4(seed, shape, "nvfp4") for seed, shape in ((1, (64, 32)), (2, (32, 64)))
    )

    def loss(x, bias, up, down):
        return (jax.nn.relu(jax_fp4.matmul(x, up, bias=bias)) @ down).sum()

    args = (
        place(mesh, x, "data"),
        place(mesh, np.zeros(64, np.float32), "model"),
        place(mesh, up.T, None, "model"),
        place(mesh, down.T, "model"),
    )
    (dx, dbias), moved = run(mesh, jax.grad(loss, (0, 1)), *args)
    dh = (xv @ upv.T > 0) * downv.sum(0)
    oracle.assert_product(dx, dh, upv, 100 * TF32)
    oracle.assert_product(dbias, np.ones(4), dh, 100 * TF32)
    assert set(moved) == {("all-reduce", "f32")}


def test_a_result_sharded_otherwise_does_not_gather_weights():
    mesh = make_mesh("auto")
    (x, xv), (w, wv) = oracle.random_dense(0, (8, 128)), oracle.random_fp4(1, (8, 128), "mxfp4")
    rows = NamedSharding(mesh, P("model"))
    args = place(mesh, x, None, "model"), place(mesh, w.T, "model")
    y, moved = run(mesh, lambda x, w: jax.lax.with_sharding_constraint(matmul32(x, w), rows), *args)
    oracle.assert_product(y, xv, wv.T)
    assert [dtype for _, dtype in moved] == ["f32"]


@pytest.mark.parametrize("mode,format", [("auto", "nvfp4"), ("explicit", "fp8")])
def test_row_scales_of_quantize_a_span_the_shards_of_k(mode, format):
    mesh = make_mesh(mode)
    x, _ = oracle.random_dense(0, (4, 128))
    x[:, :64] *= 37
    w, wv = oracle.random_fp4(1, (8, 128), "mxfp4")
    args = place(mesh, x, None, "model"), place(mesh, w.T, "model")
    y, moved = run(mesh, functools.partial(matmul32, quantize_a=format), *args)
    oracle.assert_product(y, oracle.quantized(x, format, global_scale="row"), wv.T, 1e-4)
    assert {name for name, _ in moved} == {"all-reduce"}


@pytest.mark.parametrize(
    "mode,format,k,quantize_a",
    [("auto", "mxfp4", 32, None), ("explicit", "mxfp4", 60, None), ("auto", "nvfp4", 96, "mxfp4")],
)
def test_a_cut_inside_a_block_gives_the_right_result(mode, format, k, quantize_a):
    mesh = make_mesh(mode)
    (x, xv), (w, wv) = oracle.random_dense(0, (4, k)), oracle.random_fp4(1, (8, k), format)
    args = place(mesh, x, None, "model"), place(mesh, w.T)
    y, _ = run(mesh, functools.partial(matmul32, quantize_a=quantize_a), *args)
    oracle.assert_product(y, oracle.quantized(x, quantize_a) if quantize_a else xv, wv.T, 1e-4)


@both_modes
def test_attention_weights_shard_by_head(mode, random_weights):
    mesh = make_mesh(mode)
    x, xv = oracle.random_dense(0, (2, 3, 32), np.float32)
    q = random_weights(1, (32, 4, 16), 0)
    out = random_weights(2, (4, 16, 32), (0, 1))

    def attend(x, q, out):
        heads = jax_fp4.einsum("btd,dhk->bthk", x, q)
        return heads, jax_fp4.einsum("bthk,hkd->btd", heads, out)

    args = place(mesh, x, "data"), place(mesh, q, None, "model"), place(mesh, out, "model")
    (heads, y), moved = run(mesh, attend, *args)
    heads = np.asarray(heads, np.float64).reshape(2, 3, 64)
    oracle.assert_product(heads, xv, oracle.values(q).reshape(32, 64), TF32)
    oracle.assert_product(y, heads, oracle.values(out).reshape(64, 32), TF32)
    assert moved == [("all-reduce", "f32")]


def test_sharded_training_matches_one_device():
    mesh = make_mesh("explicit")
    x, w = (oracle.random_dense(i, s, np.float32)[0] for i, s in enumerate([(4, 64), (64, 8)]))

    def loss(x, w):
        return jax_fp4.matmul(x, w, quantize_a="mxfp4", quantize_b="mxfp4").sum()

    (dx, dw), _ = run(mesh, jax.grad(loss, (0, 1)), place(mesh, x, "data"), place(mesh, w, "model"))
    oracle.assert_product(dx, np.ones((4, 8)), oracle.quantized(w.T, "mxfp4"), TF32)
    oracle.assert_product(dw, oracle.quantized(x, "mxfp4").T, np.ones((4, 8)), TF32)


def test_fp8_times_dense_sums_over_an_explicit_axis():
    mesh = make_mesh("explicit")
    (x, _), (w, wv) = oracle.random_dense(0, (4, 8)), oracle.random_dense(1, (8, 2))
    args = place(mesh, x, "data", "model"), place(mesh, w, "model")
    y, _ = run(mesh, functools.partial(matmul32, quantize_a="fp8"), *args)
    oracle.assert_product(y, oracle.quantized(x, "fp8"), wv)


def test_vmap_keeps_an_explicitly_sharded_axis():
    mesh = make_mesh("explicit")
    (x, xv), (w, wv) = oracle.random_dense(0, (2, 3, 32)), oracle.random_fp4(1, (2, 8, 32), "nvfp4")
    y, moved = run(mesh, jax.vmap(matmul32), place(mesh, x, "data"), place(mesh, w.mT, "data"))
    oracle.assert_product(y, xv, wv.mT)
    assert moved == []


@both_modes
def test_eager_calls_need_no_mesh_in_context(mode):
    mesh = make_mesh(mode)
    (x, xv), (w, wv) = oracle.random_dense(0, (4, 64)), oracle.random_fp4(1, (8, 64), "nvfp4")
    y = matmul32(place(mesh, x), place(mesh, w.T, None, "model"))
    oracle.assert_product(y, xv, wv.T)
    assert y.sharding.shard_shape(y.shape) == (4, 4)


def test_jit_may_be_what_shards_the_operands():
    mesh = make_mesh("auto")
    (x, xv), (w, wv) = oracle.random_dense(0, (4, 64)), oracle.random_fp4(1, (8, 64), "nvfp4")
    columns = jax_fp4.shardings(w.T, NamedSharding(mesh, P(None, "model")))
    y = jax.jit(matmul32, in_shardings=(None, columns))(x, jax.tree.map(np.asarray, w.T))
    oracle.assert_product(y, xv, wv.T)
    assert y.sharding.shard_shape(y.shape) == (4, 4)


def test_shard_map_tracks_varying_axes():
    mesh = make_mesh("explicit")
    x, xv = oracle.random_dense(0, (4, 128), np.float32)
    w, wv = oracle.random_fp4(1, (8, 128), "nvfp4")
    args = place(mesh, x, None, "model"), place(mesh, w.T, "model")
    specs = {"in_specs": (P(None, "model"), jax_fp4.shardings(w.T, P("model"))), "out_specs": P()}
    summed = jax.shard_map(lambda x, w: jax.lax.psum(x @ w, "model"), mesh=mesh, **specs)
    y, moved = run(mesh, summed, *args)
    oracle.assert_product(y, xv, wv.T, TF32)
    assert moved == [("all-reduce", "f32")]
    with pytest.raises(ValueError, match="out_specs"):  # The sum was forgotten.
        run(mesh, jax.shard_map(lambda x, w: x @ w, mesh=mesh, **specs), *args)


def test_shard_map_sums_the_gradient_of_a_replicated_operand():
    mesh = make_mesh("auto")
    x, _ = oracle.random_dense(0, (4, 32), np.float32)
    w, wv = oracle.random_fp4(1, (8, 32), "nvfp4")
    layer = jax.shard_map(
        lambda x, bias, w: jax_fp4.matmul(x, w, bias=bias),
        mesh=mesh,
        in_specs=(P("data"), P("model"), jax_fp4.shardings(w.T, P(None, "model"))),
        out_specs=P("data", "model"),
    )
    gradient = jax.grad(lambda *args: layer(*args).sum(), (0, 1))
    (dx, dbias), _ = run(mesh, gradient, x, np.zeros(8, np.float32), place(mesh, w.T))
    oracle.assert_product(dx, np.ones((4, 8)), wv, TF32)
    np.testing.assert_array_equal(dbias, np.full(8, 4))


@both_modes
def test_shard_map_over_some_axes(mode):
    mesh = make_mesh(mode)
    (x, xv), (w, wv) = oracle.random_dense(0, (4, 32)), oracle.random_fp4(1, (8, 32), "nvfp4")
    layer = jax.shard_map(
        matmul32, mesh=mesh, axis_names={"data"}, in_specs=(P("data"), P()), out_specs=P("data")
    )
    args = place(mesh, x, "data"), place(mesh, w.T, None, "model")
    if mode == "auto":
        with pytest.warns(jax_fp4.FallbackWarning, match="inside a shard_map"):
            y, _ = run(mesh, layer, *args)
    else:
        y, moved = run(mesh, layer, *args)
        assert moved == [] or jax.__version_info__ < (0, 11)  # That gathers dense weights too.
    oracle.assert_product(y, xv, wv.T)


@pytest.mark.parametrize(
    "mode,x_spec,w_spec",
    [
        ("explicit", ("data",), (None, None, "model")),
        ("auto", (None, "model"), ("data", "model")),
    ],
)
def test_experts_shard_without_being_gathered(mode, x_spec, w_spec):
    mesh, sizes = make_mesh(mode), np.array([3, 0, 4, 3], np.int32)
    x, xv = oracle.random_dense(0, (12, 64), np.float32)
    w, wv = oracle.random_fp4(1, (4, 8, 64), "nvfp4")
    bias = oracle.random_dense(2, (4, 8), np.float32)[0]

    def both(x, bias, w, sizes):
        y, pull = jax.vjp(lambda x, bias: jax_fp4.grouped_matmul(x, w, sizes, bias=bias), x, bias)
        return y, *pull(y)

    args = place(mesh, x, *x_spec), place(mesh, bias), place(mesh, w.mT, *w_spec)
    (y, dx, dbias), moved = run(mesh, both, *args, place(mesh, sizes, "model"))
    y, dx, dbias = (np.asarray(value, np.float64) for value in (y, dx, dbias))
    for expert, rows in enumerate([slice(0, 3), slice(3, 3), slice(3, 7), slice(7, 10)]):
        oracle.assert_product(y[rows], xv[rows], wv[expert].T, TF32, bias[expert])
        oracle.assert_product(dx[rows], y[rows], wv[expert], TF32)
        oracle.assert_product(dbias[expert], np.ones(len(y[rows])), y[rows])
    assert not y[10:].any() and not dx[10:].any()
    assert "u8" not in {dtype for _, dtype in moved}


def test_shardings_follow_the_dense_weight():
    w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones((2, 64, 4, 8)), "nvfp4", axis=1))
    specs = jax_fp4.shardings(w, P("a", "b", "c"))
    assert specs.data == specs.scales == P("a", "c", None, "b")
    assert specs.global_scale == P("a")
    one = jax.sharding.make_single_device_sharding(jax.devices()[1])
    assert jax.tree.leaves(jax_fp4.shardings(w, one)) == [one] * 3


@pytest.mark.parametrize(
    "shape,layout,spec,message",
    [
        ((8, 96), "plain", (None, "model"), r"multiple of 32 elements.*\[1, 3\]"),
        ((8, 60), "plain", (None, "model"), r"unpadded.*\[1\]"),
        ((384, 128), "blocked", ("model",), r"multiple of 128 rows.*\[1, 3\]"),
        ((256, 256), "aiter", ("model",), r"multiple of 256 rows"),
        ((8, 64), "plain", (None, None, "model"), "more entries"),
    ],
)
def test_shardings_name_the_sizes_that_work(shape, layout, spec, message):
    w, _ = oracle.random_fp4(0, shape, "mxfp4", layout=layout)
    with pytest.raises(ValueError, match=message):
        place(make_mesh("auto"), w, *spec)


def test_einsum_gathers_what_is_cut_on_a_second_block_axis(random_weights):
    mesh, w = make_mesh("explicit"), random_weights(1, (4, 16, 8), (0, 1))
    x, xv = oracle.random_dense(0, (2, 4, 16), np.float32)
    einsum = functools.partial(jax_fp4.einsum, "thk,hkd->td", out_sharding=P("data"))
    y, _ = run(mesh, einsum, place(mesh, x, None, None, "model"), place(mesh, w))
    oracle.assert_product(y, xv.reshape(2, 64), oracle.values(w).reshape(64, 8), TF32)
    assert y.sharding.spec == P("data", None)


@pytest.mark.skipif(jax.device_count() < 6, reason="needs six devices")
def test_operands_move_between_two_axes_of_an_odd_mesh():
    """If this reshard were done in a single step, XLA would abort the process."""
    mesh = jax.make_mesh((2, 3), ("a", "b"), devices=jax.devices()[:6])
    x, w = (oracle.random_dense(0, s, np.float32)[0] for s in [(6, 18, 96), (6, 96, 18)])
    loss = lambda w, x: jax_fp4.matmul(x, w, quantize_a="nvfp4", quantize_b="nvfp4").sum()  # noqa: E731
    dw, _ = run(mesh, jax.grad(loss), place(mesh, w, ("b", "a")), place(mesh, x, None, "b", "a"))
    rounded = oracle.quantized(x, "nvfp4", global_scale="row")
    oracle.assert_product(dw, rounded.mT, np.ones((18, 18)), TF32)


def test_unplaced_operands_under_a_mesh_give_no_warning():
    (x, xv), (w, wv) = oracle.random_dense(0, (4, 32)), oracle.random_fp4(1, (8, 32), "nvfp4")
    with jax.set_mesh(make_mesh("auto")):
        oracle.assert_product(matmul32(x, jax.tree.map(np.asarray, w.T)), xv, wv.T)
