"""The Flax NNX layers that stand in for dense ones. Each is an einsum with an FP4 kernel."""

import string
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax.sharding import Sharding
from jax.typing import DTypeLike
from opt_einsum.parser import parse_einsum_input

from jax_fp4._arrays.adapted import Adapted, DenseWeight, factor_key
from jax_fp4._arrays.formats import DENSE_DTYPES
from jax_fp4._arrays.methods import block_axes, outer_axes
from jax_fp4._arrays.pytrees import unlabelled
from jax_fp4._arrays.shardings import axis_labels, shardings
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._models.layer import Layer
from jax_fp4._ops.matmul.einsum import einsum
from jax_fp4._ops.quantize.quantize import Quantizer

DENSE = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)
# The attributes that a swapped layer has in place of `kernel`, beside the kernel's leaves.
_OWN = ("lora_a", "lora_b", "lora_scale", "quantize_a", "_leaf_names", "_structure", "_dense_type")
_PACKED = ("data", "scales", "global_scale")


class FP4Param(nnx.Variable):
    """A leaf of a frozen FP4 kernel. It is not an `nnx.Param`, so that optimisers skip it.

    Example:
        >>> import jax.numpy as jnp, jax_fp4.nnx
        >>> from flax import nnx
        >>> dense = nnx.Linear(64, 8, rngs=nnx.Rngs(0))
        >>> len(nnx.state(jax_fp4.nnx.quantize_model(dense, "nvfp4"), jax_fp4.nnx.FP4Param))
        3
    """


class FP4Layer(nnx.Module, Layer):
    """What `FP4Linear` and `FP4Einsum` share.

    Each leaf of the kernel is a variable of its own, because each has its own sharding annotation.
    A variable is named by the leaf's labelled pytree key, so that a checkpoint of the model's state
    records the block axis and LoRA's scale. The dense layer's other attributes are kept.

    Attributes:
        bias: the dense layer's variable, or None.
        lora_a, lora_b: `nnx.LoRAParam`s once `add_lora` has run, else None.
    """

    def __init__(self, dense: Any, kernel: Any, quantize_a: Quantizer | str | None) -> None:
        for name, value in _attributes(dense).items():
            setattr(
                self, name, nnx.data(value) if name == "bias" or _holds_arrays(value) else value
            )
        pairs, self._structure = jax.tree.flatten_with_path(kernel)
        self._leaf_names = tuple(_variable_name(keys[-1].name) for keys, _ in pairs)
        kind = nnx.Param if isinstance(kernel, DenseWeight) else FP4Param
        self.global_scale = nnx.data(None)
        each = zip(self._leaf_names, pairs, _leaf_metadata(dense.kernel, kernel), strict=True)
        for name, (_, leaf), metadata in each:
            setattr(self, name, kind(leaf, **metadata))
        self.lora_a: Any = nnx.data(None)
        self.lora_b: Any = nnx.data(None)
        self.lora_scale = 1.0
        self.quantize_a = nnx.data(quantize_a) if isinstance(quantize_a, Quantizer) else quantize_a
        # A kernel that is packed already has no dtype.
        self.param_dtype = getattr(dense.kernel.get_value(), "dtype", None) or dense.param_dtype
        self._dense_type = type(dense)

    def __getattr__(self, name: str) -> Any:
        """A variable, by its name without the label."""
        for key, value in vars(self).items():
            if unlabelled(key) == name:
                return value
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    @property
    def kernel(self) -> Any:
        """The weight without its adapter, in the dense kernel's shape."""
        leaves = [getattr(self, name).get_value() for name in self._leaf_names]
        return jax.tree.unflatten(self._structure, leaves)

    def _weight(self) -> Any:
        if self.lora_a is None:
            return self.kernel
        factors = self.lora_a.get_value(), self.lora_b.get_value()
        return Adapted(self.kernel, *factors, self.lora_scale)

    def _set_adapter(self, w: Adapted) -> None:
        names = self._annotation() or [None] * w.ndim
        batch = [names[i] for i in outer_axes(w)[: w.batch_rank]]
        for key in [key for key in vars(self) if unlabelled(key) in w.parts()]:
            delattr(self, key)
        for name, x in w.parts().items():
            metadata = self._metadata((*batch, *[None] * (x.ndim - len(batch))))
            setattr(self, factor_key(name, w.scale), nnx.LoRAParam(x, **metadata))
        self.lora_scale = w.scale

    def _own_names(self) -> list[str]:
        own = {*_OWN, *_PACKED, *map(unlabelled, self._leaf_names)}
        return [name for name in vars(self) if unlabelled(name) in own]

    def _others(self) -> dict[str, Any]:
        own = self._own_names()
        return {name: value for name, value in _attributes(self).items() if name not in own}

    def _with_weight(self, w: Any) -> "FP4Layer":
        dense = self._as_dense(jax.ShapeDtypeStruct(w.shape, self.param_dtype))
        layer = type(self)(dense, w.base if isinstance(w, Adapted) else w, self.quantize_a)
        if isinstance(w, Adapted):
            layer._set_adapter(w)
        return layer

    def _merged(self, dtype: DTypeLike) -> Any:
        return self._as_dense(self._weight().dequantize(dtype))

    def _as_dense(self, kernel: Any) -> Any:
        dense = jax.tree.map(lambda leaf: leaf, self)
        for name in self._own_names():
            delattr(dense, name)
        object.__setattr__(dense, "__class__", self._dense_type)
        metadata = self._metadata(self._annotation())
        dense.kernel = nnx.Param(kernel, **metadata)
        return dense

    def _annotation(self) -> tuple[Any, ...] | None:
        """The name of each axis of the kernel, if they have names."""
        names = getattr(self, self._leaf_names[0]).get_metadata().get("out_sharding")
        if not isinstance(names, tuple) or not names:
            return None
        given = dict(zip(axis_labels(self.kernel)[0], names, strict=True))
        return tuple(map(given.get, range(self.kernel.ndim)))

    def _metadata(self, names: tuple[Any, ...] | None) -> dict[str, Any]:
        """Metadata for a new variable. Flax's transforms expect it to name the axes they map."""
        return (
            {**getattr(self, self._leaf_names[0]).get_metadata(), "out_sharding": names}
            if self._annotation()
            else {}
        )

    def _einsum(self, spec: str, x: jax.Array, out_sharding: Any) -> jax.Array:
        w = self._weight()
        bias: Any = None if self.bias is None else self.bias[...]
        dtype = self.dtype or jnp.result_type(x, self.param_dtype, *[bias] * (bias is not None))
        if self.dtype is not None or x.dtype.name not in DENSE_DTYPES:
            # Without a dtype, the product itself promotes its operands, at no cost.
            x = x.astype(dtype)
        operands, out, _ = parse_einsum_input((spec, x.shape, w.shape), shapes=True)
        sizes = dict(zip(operands.split(",")[1], w.shape, strict=True))
        features = "".join(axis for axis in out if axis in sizes)
        fused = bias is not None and out.endswith(features)
        y = einsum(
            spec,
            x,
            w,
            bias=jnp.reshape(bias, [sizes[axis] for axis in features]) if fused else None,
            quantize_a=self.quantize_a,
            out_dtype=self.preferred_element_type or dtype,
            precision=self.precision,
            out_sharding=out_sharding,
        )
        if bias is not None and not fused:
            y += bias.reshape([sizes.get(axis, 1) for axis in out]).astype(y.dtype)
        return y


class FP4Linear(FP4Layer):
    """What `quantize_model` makes of an `nnx.Linear` or `nnx.LinearGeneral`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4.nnx
        >>> from flax import nnx
        >>> dense = nnx.Linear(64, 8, rngs=nnx.Rngs(0))
        >>> jax_fp4.nnx.quantize_model(dense, "nvfp4")(jnp.ones((2, 64))).shape
        (2, 8)
    """

    axis: tuple[int, ...] = (-1,)  # A `LinearGeneral` overrides this with its own attribute.

    @property
    def batch_rank(self) -> int:
        return len(getattr(self, "batch_axis", ()))

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        x_axes = string.ascii_lowercase[: inputs.ndim]
        summed = "".join(sorted(x_axes[axis] for axis in self.axis))
        features = string.ascii_uppercase[: -1 - block_axes(self.kernel)[-1]]
        kept = "".join(axis for axis in x_axes if axis not in summed)
        spec = f"{x_axes},{x_axes[: self.batch_rank]}{summed}{features}->{kept}{features}"
        return self._einsum(spec, inputs, out_sharding)


class FP4Einsum(FP4Layer):
    """What `quantize_model` makes of an `nnx.Einsum`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4.nnx
        >>> from flax import nnx
        >>> dense = nnx.Einsum("td,dhk->thk", (64, 2, 4), rngs=nnx.Rngs(0))
        >>> jax_fp4.nnx.quantize_model(dense, "nvfp4")(jnp.ones((3, 64))).shape
        (3, 2, 4)
    """

    def __call__(
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        return self._einsum(einsum_str or self.einsum_str, inputs, out_sharding)


def stand_in(dense: Any, kernel: Any, quantize_a: Quantizer | str | None) -> FP4Layer:
    return (FP4Einsum if isinstance(dense, nnx.Einsum) else FP4Linear)(dense, kernel, quantize_a)


def why_not_swapped(dense: Any) -> str | None:
    """The reason why a stand-in would not behave as this layer does, or None."""
    kind = type(dense).__name__
    own_call = all(type(dense).__call__ is not known.__call__ for known in DENSE)
    hooks = [getattr(dense, name, None) for name in ("dot_general", "dot_general_cls", "einsum_op")]
    if own_call or any(hook not in (None, jax.lax.dot_general, jnp.einsum) for hook in hooks):
        return f"this {kind} has its own `__call__` or product, which a swap would lose"
    if getattr(dense, "promote_dtype", promote_dtype) is not promote_dtype:
        return f"this {kind} has its own `promote_dtype`, which a swap would lose"
    for name, value in _attributes(dense).items():
        # Another library's adapter hooks into the dense product, which a stand-in never makes.
        if (
            name in (*_OWN, *_PACKED, *Transformed.PATTERNS, "values")
            or isinstance(value, nnx.LoRAParam)
            or ("lora" in name and _holds_arrays(value))
        ):
            return (
                f"this {kind} has {name!r}, an adapter or other state that a swap would not apply"
            )
    if isinstance(dense, nnx.Einsum):
        own = tuple(dense.kernel_shape)
    else:
        features = jax.tree.leaves((dense.in_features, dense.out_features))
        own = (*getattr(dense, "batch_axis", {}).values(), *features)
    shape = dense.kernel.shape
    if len(shape) > len(own) and shape[-len(own) :] != own:
        return (
            f"this {kind}'s kernels {own} are stacked as {shape}, and swapped layers can be "
            "stacked only on leading axes"
        )
    if not contracted_axes(dense):
        return (
            f"{dense.einsum_str!r} must sum over adjacent axes of the kernel, with no '...' after "
            "them, to have blocks along them"
        )
    return None


def contracted_axes(dense: Any) -> tuple[int, ...]:
    """The kernel's summed axes, or none if they cannot be blocked as one.

    They are counted from the end, since `nnx.vmap` may have stacked layers.
    """
    if isinstance(dense, nnx.Linear):
        return (-2,)
    if isinstance(dense, nnx.LinearGeneral):
        end = -len(dense.out_features)
        return tuple(range(end - len(dense.in_features), end))
    operands, out = dense.einsum_str.split("->")
    kernel = operands.split(",")[1]
    axes = [i for i, letter in enumerate(kernel, -len(kernel)) if letter not in out + "."]
    adjacent = axes and axes == list(range(axes[0], axes[-1] + 1))
    return tuple(axes) if adjacent and "." not in kernel[axes[0] :] else ()


def _variable_name(key: str) -> str:
    """The name of a kernel's leaf. Factors inside a kernel are a frozen correction."""
    return unlabelled(key).replace("lora", "correction") if key.startswith("lora") else key


def _attributes(layer: Any) -> dict[str, Any]:
    """A layer's attributes, apart from the kernel and Flax's own records."""
    found = vars(layer).items()
    return {name: x for name, x in found if name != "kernel" and not name.startswith("_pytree__")}


def _holds_arrays(value: Any) -> bool:
    return any(map(nnx.is_data, jax.tree.leaves(value, nnx.is_data)))


def _leaf_metadata(dense: Any, w: Any) -> list[dict[str, Any]]:
    """The dense variable's metadata for each leaf, with its sharding annotation in stored order."""
    # The leaves are in place already, and Flax would need the mesh to place them again.
    metadata = {**dense.get_metadata(), "eager_sharding": False}
    given = metadata.get("out_sharding")
    if not given:
        return [metadata] * len(jax.tree.leaves(w))
    if isinstance(given, Sharding):
        annotations = jax.tree.leaves(shardings(w, given))
    else:  # These may be logical axis names, which only the user's rules can resolve.
        names = dict(enumerate(given))
        annotations = [tuple(map(names.get, labels)) for labels in axis_labels(w)]  # type: ignore[arg-type]
    return [{**metadata, "out_sharding": annotation} for annotation in annotations]
