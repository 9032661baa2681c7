"""Gated layers as users write them from single products, and their float64 results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4._cli.bench import data
from jax_fp4._cli.bench.cases import Case


def composed_mlp(product: Callable[..., jax.Array], x: jax.Array, gate_up: Any, down: Any) -> Any:
    gate, up = jnp.split(product(x, gate_up), 2, axis=-1)
    return product(jax.nn.silu(gate) * up, down)


def composed_moe(
    grouped: Callable[..., jax.Array],
    x: jax.Array,
    gate_up: Any,
    down: Any,
    experts: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """Sorts the tokens by expert, runs two grouped products, and sums each token's results."""
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=gate_up.shape[0])
    rows = x[order // experts.shape[1]]
    y = composed_mlp(lambda a, w: grouped(a, w, sizes), rows, gate_up, down)
    by_token = y[jnp.argsort(order)].reshape(*experts.shape, -1)
    return (by_token * weights[..., None]).sum(axis=1).astype(x.dtype)


def expected(case: Case) -> np.ndarray:
    """The checked rows of the layer's result."""
    checked = data.checked_rows(case.m)
    experts, factors = (x[checked] for x in data.routing(case, case.m))
    rows = data.activations(case, "dense", 1)[1][0, checked]
    first = data.pool_product("dense", case.format, case.k)
    gate, up = np.split(first[rows[:, None, None], data.weights(case)[1][experts]], 2, axis=-1)
    pool, columns = data.weights(case.down)
    second = (gate / (1 + np.exp(-gate)) * up) @ pool.values.T
    return np.einsum("tcn,tc->tn", np.take_along_axis(second, columns[experts], axis=2), factors)
