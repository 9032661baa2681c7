"""The Flax NNX layers that stand in for dense ones. Each is an einsum with an FP4 kernel."""

import string
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Sharding
from jax.typing import DTypeLike
from opt_einsum.parser import parse_einsum_input

from jax_fp4._arrays.array import FP4Array, block_axes
from jax_fp4._arrays.formats import DENSE_DTYPES
from jax_fp4._arrays.shardings import leaf_labels, shardings
from jax_fp4._models import low_rank
from jax_fp4._ops.matmul.einsum import einsum
from jax_fp4._ops.quantize.quantize import Quantizer


class FP4Param(nnx.Variable):
    """A leaf of a frozen FP4 kernel. It is no `nnx.Param`, so `nnx.grad` and optimisers skip it."""


class FP4Layer(nnx.Module):
    """What `FP4Linear` and `FP4Einsum` share.

    Each leaf of the kernel is a variable of its own, because each has its own sharding annotation.

    Attributes:
        bias: the dense layer's variable, or None.
        lora_a, lora_b: `nnx.LoRAParam`s once `add_lora` has run, else None.
    """

    def __init__(self, dense: Any, kernel: FP4Array, quantize_a: Quantizer | str | None) -> None:
        leaves, self._structure = jax.tree.flatten(kernel)
        variables = [
            FP4Param(leaf, **metadata)
            for leaf, metadata in zip(leaves, _leaf_metadata(dense.kernel, kernel), strict=True)
        ]
        self.data, self.scales = variables[:2]
        self.global_scale = nnx.data(variables[2] if len(variables) > 2 else None)
        self.bias = nnx.data(dense.bias)
        self.lora_a: Any = nnx.data(None)
        self.lora_b: Any = nnx.data(None)
        self.lora_scale = 1.0
        self.quantize_a = nnx.data(quantize_a) if isinstance(quantize_a, Quantizer) else quantize_a
        self.dtype, self.param_dtype = dense.dtype, dense.kernel.dtype
        self.preferred_element_type = dense.preferred_element_type

    @property
    def kernel(self) -> FP4Array:
        """The weights, with the dense kernel's shape."""
        variables = (self.data, self.scales, self.global_scale)
        leaves = [variable.get_value() for variable in variables if variable is not None]
        return jax.tree.unflatten(self._structure, leaves)

    def _add_lora(self, rank: int, scale: float, key: jax.Array, dtype: DTypeLike) -> None:
        a, b = low_rank.initial_factors(self.kernel, rank, key, dtype)
        metadata: list[dict[str, Any]] = [{}, {}]
        names = self.data.get_metadata().get("out_sharding")
        if isinstance(names, tuple):  # Flax's transforms expect the name of each mapped axis.
            batch = names[: a.ndim - len(block_axes(self.kernel)) - 1]
            metadata = [
                {
                    **self.data.get_metadata(),
                    "out_sharding": batch + (None,) * (x.ndim - len(batch)),
                }
                for x in (a, b)
            ]
        self.lora_a, self.lora_b = nnx.LoRAParam(a, **metadata[0]), nnx.LoRAParam(b, **metadata[1])
        self.lora_scale = scale

    def _einsum(self, spec: str, x: jax.Array, out_sharding: Any) -> jax.Array:
        w = self.kernel
        bias: Any = None if self.bias is None else self.bias[...]
        dtype = self.dtype or jnp.result_type(x, self.param_dtype, *[bias] * (bias is not None))
        if self.dtype is not None or x.dtype.name not in DENSE_DTYPES:
            x = x.astype(dtype)  # Otherwise the product promotes, which costs nothing.
        operands, out, _ = parse_einsum_input((spec, x.shape, w.shape), shapes=True)
        x_axes, w_axes = operands.split(",")

        sizes = dict(zip(w_axes, w.shape, strict=True))
        features = "".join(axis for axis in out if axis in sizes)
        fused = bias is not None and out.endswith(features)
        y = einsum(
            spec,
            x,
            w,
            bias=jnp.reshape(bias, [sizes[axis] for axis in features]) if fused else None,
            quantize_a=self.quantize_a,
            out_dtype=self.preferred_element_type or dtype,
        )
        if bias is not None and not fused:
            y += bias.reshape([sizes.get(axis, 1) for axis in out]).astype(y.dtype)
        if self.lora_a is not None:
            y += self._update(x, x_axes, w_axes, out).astype(y.dtype)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    def _update(self, x: jax.Array, x_axes: str, w_axes: str, out: str) -> jax.Array:
        rank = next(letter for letter in string.ascii_letters if letter not in x_axes + w_axes)
        a_axes, b_axes = map("".join, low_rank.factor_axes(self.kernel, w_axes, rank))
        kept = "".join(axis for axis in out if axis in x_axes + a_axes) + rank
        # Explicit mesh axes want to be told where a sum over a sharded axis goes.
        sharding = jax.typeof(x).sharding
        along = dict(zip(x_axes, sharding.spec, strict=True))
        placed = sharding.update(spec=jax.P(*map(along.get, kept))) if any(along.values()) else None
        a, b = (
            self.lora_a[...].astype(x.dtype),
            (self.lora_scale * self.lora_b[...]).astype(x.dtype),
        )
        narrow = jnp.einsum(f"{x_axes},{a_axes}->{kept}", x, a, out_sharding=placed)
        return jnp.einsum(f"{kept},{b_axes}->{out}", narrow, b)


class FP4Linear(FP4Layer):
    """What `quantize_model` makes of an `nnx.Linear` or `nnx.LinearGeneral`."""

    def __init__(self, dense: Any, kernel: FP4Array, quantize_a: Quantizer | str | None) -> None:
        super().__init__(dense, kernel, quantize_a)
        self.in_features, self.out_features = dense.in_features, dense.out_features
        self.axis = getattr(dense, "axis", (-1,))
        self.batch_rank = len(getattr(dense, "batch_axis", ()))

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        x_axes = string.ascii_lowercase[: inputs.ndim]
        summed = "".join(sorted(x_axes[axis] for axis in self.axis))
        features = string.ascii_uppercase[: -1 - block_axes(self.kernel)[-1]]
        kept = "".join(axis for axis in x_axes if axis not in summed)
        spec = f"{x_axes},{x_axes[: self.batch_rank]}{summed}{features}->{kept}{features}"
        return self._einsum(spec, inputs, out_sharding)


class FP4Einsum(FP4Layer):
    """What `quantize_model` makes of an `nnx.Einsum`."""

    def __init__(self, dense: Any, kernel: FP4Array, quantize_a: Quantizer | str | None) -> None:
        super().__init__(dense, kernel, quantize_a)
        self.einsum_str, self.kernel_shape = dense.einsum_str, dense.kernel_shape

    def __call__(
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        return self._einsum(einsum_str or self.einsum_str, inputs, out_sharding)


def _leaf_metadata(dense: Any, w: FP4Array) -> list[dict[str, Any]]:
    """The dense variable's metadata for each leaf, with its sharding annotation in stored order."""
    # The leaves are in place already, and Flax would need the mesh to place them again.
    metadata = {**dense.get_metadata(), "eager_sharding": False}
    given = metadata.get("out_sharding")
    if not given:
        return [metadata] * len(jax.tree.leaves(w))
    if isinstance(given, Sharding):
        annotations = jax.tree.leaves(shardings(w, given))
    else:  # Perhaps logical names, which mean nothing without the user's rules.
        names = [*given, *[None] * (w.ndim - len(given))]
        outer = tuple(name for i, name in enumerate(names, -w.ndim) if i not in block_axes(w))
        annotations = leaf_labels(w, outer, names[block_axes(w)[0]])
    return [{**metadata, "out_sharding": annotation} for annotation in annotations]
