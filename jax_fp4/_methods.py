"""Connects the methods of the weights, `vmap` and Flax's files to the code that implements them."""

import functools
from typing import Any

import jax
import numpy as np
from jax.interpreters import batching

from jax_fp4._arrays import compiled, flax_state, indexing, mapping, weights
from jax_fp4._arrays.methods import operations
from jax_fp4._arrays.shardings import with_result_sharding
from jax_fp4._backend import private_jax
from jax_fp4._ops.matmul.dense import plain_matmul
from jax_fp4._ops.matmul.einsum import dot_general
from jax_fp4._ops.quantize.dequantize import dequantize


def _transpose(w: Any, permutation: Any) -> Any:
    return weights.scannable(weights.transpose(w, permutation))


def _reshape(w: Any, shape: Any, out_sharding: Any = None) -> Any:
    if out_sharding is not None:
        return with_result_sharding(functools.partial(_reshaped, shape=shape), (w,), out_sharding)
    if isinstance(jax.tree.leaves(w)[0], np.ndarray):  # A weight on the host stays there.
        return _reshaped(w, shape)
    return compiled.call(_reshaped, w, shape)


def _reshaped(w: Any, shape: Any) -> Any:
    return weights.scannable(weights.reshape(w, shape))


vars(operations).update(
    dot_general=dot_general,
    dequantize=dequantize,
    indexer=indexing.Indexer,
    plain_matmul=plain_matmul,
    reshape=_reshape,
    take=indexing.take,
    transpose=_transpose,
)

# `Adapted` stays an ordinary pytree for `vmap`, so that its factors can be mapped without its base.
for _kind in weights.FROZEN:
    batching.register_vmappable(_kind, int, int, mapping.to_element, mapping.from_element, None)
    private_jax.register_type(_kind, mapping.dense_type)

flax_state.register_when_imported()
