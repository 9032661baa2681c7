"""Fusion runs on every jitted `intercept`, so no program may make it fail or change a value."""

import functools

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fp4
from fusion.fusing import (
    TF32,
    assert_close,
    check,
    normal,
    packed,
    parameters,
    rms_norm,
    steps,
    widened,
)

W = parameters(a=(32, 32), b=(32, 32), gain=(32,))
X = normal(3, 32)


def call_with_two_results(w, x):
    first, second = jax.jit(lambda p, q: (p * 2, q[..., ::-1] + 1))(x, jnp.sin(x))
    return (x @ w["a"]) * first + second


def call_whose_other_result_is_an_input(w, x):
    first, second = jax.jit(lambda p, q: (p * 2, q**0.3))(x, jnp.abs(w["gain"]))
    return rms_norm(first, second) @ w["a"]


def call_with_an_unused_operand(w, x):
    return jax.jit(lambda y, unused: y * 2)(x @ w["a"], jnp.sin(jnp.cos(x) @ w["b"]))


def split_of_another_array(w, x):
    scale, shift = jnp.split(jnp.tile(jnp.sin(x), 2), 2, axis=-1)
    return (rms_norm(x, w["gain"]) * scale + shift) @ w["a"] * scale


def results_returned_twice(w, x):
    h = rms_norm(x, w["gain"])
    y = jnp.tanh(h @ w["a"])
    return y, y, h, h, x, 1.0


def one_weight_twice(w, x):
    return (x @ w["a"]) * (x @ w["a"]) @ w["a"], x @ w["a"]


def the_result_as_both_operands(w, x):
    y = x @ w["a"]
    return y * y + y


def unused_products(w, x):
    jnp.tanh(x @ w["a"]) @ w["b"]
    return x @ w["b"] + 1


def integer_and_boolean_results(w, x):
    y = x @ w["a"]
    return (x @ w["b"] * 4).astype(jnp.int32), (y > 0) & (y < 1)


def rounding_casts(w, x):
    y = (x @ w["a"] * 4).astype(jnp.int32).astype(jnp.float32) / 4
    z = y.astype(jnp.float8_e4m3fn).astype(jnp.float32) @ w["b"]
    return jax.nn.relu(z - 0.013).astype(bool) * lax.reduce_precision(x, 5, 2) + 1


def integer_and_boolean_inputs(w, x):
    columns = jnp.arange(32)
    return jnp.where(columns % 2 == 0, (x * (columns > 3)) @ w["a"] * columns, 2)


def booleans_as_numbers(w, x):
    y = x @ w["a"]
    return ((y > 0) + (y > 1)).astype(y.dtype) + ((y > 0) * (y < 1)) + (y > 0) / 2 + ~(y > 1) * y


def weak_types(w, x):
    return jnp.asarray(2.0) * (jnp.full(x.shape, 0.5) @ w["a"]) + 1, lax.full_like(x, 3) @ w["b"]


def scalars_only(w, x):
    return (x.sum() * jnp.ones_like(x)) @ w["a"], x @ w["b"] * 0 + x[0, 0]


def infinite_constants(w, x):
    y = x @ w["a"]
    return jnp.exp(jnp.where(y > 0, -jnp.inf, y)) + jnp.minimum(y, jnp.inf) + y**0 + 2**y


def a_selection_among_three(w, x):
    y = x @ w["a"]
    return lax.select_n(jnp.int32(x > 0) * 2, y, -y, y * 3)


def complex_steps(w, x):
    return jnp.abs((x @ w["a"]) * (1 + 2j)) + jnp.abs(x + 1j) @ w["b"]


def random_keys(w, x):
    keys = jax.random.split(jax.random.key(0), (1, 2)).reshape(2)
    return (x @ w["a"]) * jax.random.bernoulli(keys[0], 0.5, x.shape) + 1


def a_broadcast_result(w, x):
    return (x @ w["a"])[:, None] + jnp.zeros((4, 1)), (x[0] @ w["b"]) * x


def zero_sizes(w, x):
    return jnp.tanh(x[:0] @ w["a"]).sum() + jnp.tanh(x @ w["a"] + 1)[:, :0].sum() + x @ w["b"]


def control_flow(w, x):
    def step(x):
        return x + jnp.tanh(rms_norm(x, w["gain"]) @ w["a"])

    x = lax.cond(x.sum() > 0, step, lambda x: -step(x), x)
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, step(s[1])), (0, x))[1]


def mutable_references(w, x):
    ref = jax.new_ref(x)
    first = x @ w["a"] + ref[...][0]
    ref[...] = first * 2
    second = x @ w["b"] + ref[...][0]
    ref[...] = jnp.tanh(second)
    return rms_norm(ref[...], w["gain"]) @ w["a"] + ref[...]


def a_barrier_and_a_name(w, x):
    y = jax.ad_checkpoint.checkpoint_name(x @ w["a"], "y")
    return lax.optimization_barrier(y * 2) @ w["b"] + jax.device_put(x)


def a_gradient_inside(w, x):
    return jax.grad(lambda x: jnp.tanh(rms_norm(x, w["gain"]) @ w["a"]).sum())(x) @ w["b"] + x


def a_product_inside_custom_rules(w, x):
    @jax.custom_vjp
    def f(x):
        return jnp.tanh(x @ w["a"] + 1)

    f.defvjp(lambda x: (f(x), None), lambda _, g: (g,))
    return f(x) @ w["b"] + x


def a_sum_over_nothing_but_a_broadcast(w, x):
    return (x / jnp.broadcast_to(w["gain"], x.shape).sum(-1, keepdims=True)) @ w["a"] + 1


def high_level_primitives_elsewhere(w, x):
    """JAX 0.12 expands the primitives of these functions in a pass before lowering."""
    return x @ w["a"] + w["gain"], jnp.searchsorted(jnp.arange(-3.0, 3), x), jnp.frexp(x)[0]


def high_level_primitives_around_products(w, x):
    return jnp.ldexp(jnp.tanh(jnp.ldexp(x, 1) @ w["a"]), 2) @ w["b"] + jnp.frexp(x)[0]


PROGRAMS = [
    *(call_with_two_results, call_whose_other_result_is_an_input, call_with_an_unused_operand),
    *(split_of_another_array, results_returned_twice, one_weight_twice, unused_products),
    *(the_result_as_both_operands, integer_and_boolean_results, rounding_casts, weak_types),
    *(integer_and_boolean_inputs, booleans_as_numbers, scalars_only, infinite_constants),
    *(a_selection_among_three, complex_steps, random_keys, a_broadcast_result, zero_sizes),
    *(control_flow, mutable_references, a_barrier_and_a_name, a_gradient_inside),
    *(a_product_inside_custom_rules, a_sum_over_nothing_but_a_broadcast),
    *(high_level_primitives_elsewhere, high_level_primitives_around_products),
]


@pytest.mark.parametrize("f", PROGRAMS)
@pytest.mark.parametrize("x", [X, X[:1]], ids=["three rows", "one row"])
def test_values(f, x, launched):
    check(f, W, x)


@pytest.mark.parametrize("f", PROGRAMS)
def test_values_where_no_kernel_takes_a_group(f):
    check(f, W, X)


@pytest.mark.gpu
@pytest.mark.parametrize("f", PROGRAMS)
@pytest.mark.parametrize("x", [X, X[:1]], ids=["three rows", "one row"])
def test_values_on_a_gpu(f, x):
    check(f, W, x, tolerance=TF32)


def block(w, x):
    return x + jnp.tanh(rms_norm(x, w["gain"]) @ w["a"]) @ w["b"]


def test_effects_run_once_and_in_order(launched):
    seen = []

    def record(number, x):
        jax.debug.callback(lambda _: seen.append(number), x, ordered=True)
        return x

    def f(w, x):
        first = record(0, x @ w["a"] + w["gain"])
        record(1, x)
        return first, record(3, x @ w["b"] + record(2, w["gain"] * 2))

    jax.block_until_ready(jax.jit(jax_fp4.intercept(f))(packed(f, W, X), X))
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3] and launched


def test_a_read_of_a_reference_stays_behind_the_write(launched):
    def f(w, x):
        ref, stream = jax.new_ref(x), x + w["gain"]
        hidden = jnp.tanh(rms_norm(stream, w["gain"]) @ w["a"])
        ref[...] = jnp.sin(x)
        return hidden @ w["b"] + ref[...], stream

    check(f, W, X)
    assert any(problem.saved for problem in launched)


@pytest.mark.parametrize(
    "parts", [lambda y: jnp.split(y, 2, axis=-1), jax.jit(lambda y: (y * 2, y + 1))]
)
def test_a_step_with_two_results_does_not_repeat_the_product(parts, launched):
    def f(w, x):
        return [jnp.sin(y) for y in parts(x @ w["a"] + w["gain"])]

    check(f, W, X)
    program = jax.make_jaxpr(jax_fp4.intercept(f))(packed(f, W, X), X)
    assert [steps(problem) for problem in launched] == ["1 bias"]
    assert "fp4_matmul" not in [eqn.primitive.name for eqn in program.eqns]


def test_a_transposed_result_that_is_also_multiplied(launched):
    def f(w, x):
        h = jnp.einsum("mk,kn->nm", x, w["a"])
        return (h + jnp.einsum("mk,kn->nm", h, w["b"])).T

    check(f, W, normal(32, 32))


def test_overflow_of_float16_is_still_seen(launched):
    def f(w, x):
        return jnp.nan_to_num((x @ w["a"] * 1e6).astype(jnp.float16))

    check(f, W, X, tolerance=1e-3)


def test_a_comparison_with_infinity_sees_the_overflow_of_float16(launched):
    def f(w, x):
        y = (x @ w["a"] * 1e6).astype(jnp.float16)
        return jnp.where(jnp.abs(y) < jnp.inf, y, 0)

    check(f, W, X, tolerance=1e-3)


def rounded(x, dtype=jnp.bfloat16):
    return x.astype(dtype).astype(x.dtype)


@pytest.mark.parametrize(
    "error",
    [
        lambda y: y - rounded(y),
        lambda y: 4 * y + rounded(y, jnp.float16) * -4,
        lambda y: y * jnp.abs(y - rounded(y)).sum(-1, keepdims=True),
        lambda y: y - rounded(rounded(y, jnp.float16)),
        lambda y: rounded(y, jnp.float16) - rounded(y),
        lambda y: jnp.where(y == rounded(y), 0.0, 1.0),
        lambda y: jnp.where(jax.jit(rounded)(y) > y, 1.0, -1.0),
    ],
)
def test_a_program_that_measures_its_own_rounding(error, launched):
    def f(w, x):  # The factor of 0 makes the values that are rounded the same in both programs.
        return error(x) @ w["a"], error(x + 0 * (x[::-1] @ w["b"]))

    check(f, W, X)


def test_a_custom_derivative_before_a_transpose_keeps_its_axes(launched):
    @jax.custom_jvp
    def scaled_by_row(y):
        return y

    scaled_by_row.defjvp(lambda y, t: (y[0], t[0] * jnp.arange(32.0)[:, None]))

    def f(w, x):
        return scaled_by_row(lax.dot_general(w["a"], x, (((0,), (1,)), ((), ())))).T

    check(f, W, X, transform=lambda f: lambda w, x: jax.jvp(lambda x: f(w, x), (x,), (x,)))


def test_a_checkpoint_policy_still_sees_names_and_products(launched):
    def f(w, x):
        return jnp.sin(jax.ad_checkpoint.checkpoint_name(jnp.tanh(x @ w["a"]), "kept") * 2).sum()

    small, policies = packed(f, W, X), jax.checkpoint_policies
    for policy, kept in (policies.save_only_these_names("kept"), 2), (policies.nothing_saveable, 1):
        g = jax.checkpoint(jax_fp4.intercept(f), policy=policy)
        residuals = jax.tree.leaves(jax.vjp(functools.partial(g, small), jnp.asarray(X))[1])
        assert sum(x.shape == X.shape for x in residuals) == kept


def test_gradients_beside_integer_inputs(launched):
    def f(w, x, ids):
        return block(w, x[ids]).sum()

    def gradient(f):
        return lambda *args: jax.grad(f, (1, 2), allow_int=True)(*args)[0]

    check(f, W, X, np.int32([2, 0]), transform=gradient)


def test_symbolic_sizes_beside_a_product_of_fixed_size(launched):
    def f(w, x):
        wide = x.astype(jnp.bfloat16).astype(jnp.float32)
        pooled = (wide * wide).sum(0, keepdims=True) + wide.max(0)
        return jnp.tanh(pooled @ w["a"]) + x, (x.T * 2).T, wide

    small, x = packed(f, W, X), np.float32(X.astype(jnp.bfloat16))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32"), np.float32)
    exported = jax.export.export(jax.jit(jax_fp4.intercept(f)))(small, rows)
    assert_close(exported.call(small, x), f(widened(small), x))
    assert launched


def test_donated_arguments(launched):
    small = packed(block, W, X)
    got = jax.jit(jax_fp4.intercept(block), donate_argnums=1)(small, jnp.array(X))
    assert_close(got, block(widened(small), X))


def test_float64_steps_keep_their_precision(launched):
    def f(w, x):
        y = (x @ w["a"]).astype(jnp.float64)
        return ((y + 1e9) - 1e9).astype(jnp.float32), block(w, x)

    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        check(f, W, X)
    assert launched


def test_strict_modes_and_checks(launched):
    def f(w, x):
        return x + jnp.tanh(rms_norm(x, w["gain"][None]) @ w["a"] + w["gain"][None]) @ w["b"]

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_checks(True),
        jax.checking_leaks(),
    ):
        check(f, W, X)
    assert launched
