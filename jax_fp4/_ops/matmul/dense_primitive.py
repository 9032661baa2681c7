"""The `fp4_matmul` primitive and its transpose, with their batching and differentiation rules.

The transpose is a primitive too. Were it traced as a dequantisation and a dot, JAX would move the
dequantisation to the forward pass and keep dense weights as the residual.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.shardings import leaf_labels, leaf_pieces
from jax_fp4._backend import serve
from jax_fp4._backend.dispatch import GPU_PLATFORMS
from jax_fp4._ops.matmul import dgrad
from jax_fp4._ops.matmul.stacking import Axes, Operands, Stacked, arrange, stack
from jax_fp4._primitive import operation as primitive
from jax_fp4._primitive.rules import (
    add_tangents,
    explicit_sharding,
    is_zero,
    lift,
    linear_jvp,
    place_like,
)
from jax_fp4._primitive.signature import Labels, Result, Signature, Split, common_pieces
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Quantization

matmul_p = primitive.define("fp4_matmul")
transpose_p = primitive.define("fp4_matmul_transpose")


def product(
    operands: Operands,
    axes: Axes,
    out_dtype: str,
    quantize: Quantization | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """The sum of `a * b` over the last axis of both, plus the bias."""
    leaves, tree = jax.tree.flatten(operands)
    return primitive.bind(matmul_p, Product(tree, axes, out_dtype, quantize, kernel), *leaves)[0]


def _pull_back(
    cotangent: jax.Array, b: FP4Array, axes: Axes, dtype: str, kernel: str | None
) -> jax.Array:
    leaves, tree = jax.tree.flatten(b)
    return primitive.bind(transpose_p, Transpose(tree, axes, dtype, kernel), cotangent, *leaves)[0]


def operand_axes(
    operands: Operands, axes: Axes, quantize: Quantization | None
) -> tuple[tuple[Labels, ...], dict[str, int]]:
    """For a `Signature`: the labels of each leaf, and the pieces that they can be cut into."""
    labels: list[Labels] = [(*axes.a, "k")]
    pieces = leaf_pieces(operands.b, axes.b)
    if isinstance(operands.a, FP4Array):
        labels = leaf_labels(operands.a, axes.a)
        pieces = common_pieces(pieces, leaf_pieces(operands.a, axes.a))
    if quantize is not None:
        pieces = common_pieces(pieces, serve.k_pieces(quantize, operands.a.shape[-1]))
    labels += leaf_labels(operands.b, axes.b)
    if operands.a_global is not None:
        labels.append(axes.a[: operands.a_global.ndim])
    if operands.bias is not None:
        labels.append(axes.bias)
    return tuple(labels), pieces


@dataclass(frozen=True)
class Product(primitive.Operation):
    """Takes the leaves of `Operands`."""

    tree: Any
    axes: Axes
    out_dtype: str
    quantize: Quantization | None
    kernel: str | None

    def signature(self, *leaves: Any) -> Signature:
        operands, axes = self.tree.unflatten(leaves), self.axes
        labels, pieces = operand_axes(operands, axes, self.quantize)
        sizes = axes.sizes(operands)
        out = Result(tuple(sizes[label] for label in axes.out), self.out_dtype, axes.out)
        return Signature(labels, (out,), pieces)

    def problem(self, *leaves: jax.Array) -> Matmul:
        return self._stacked(self.tree.unflatten(leaves)).problem

    def _stacked(self, operands: Operands, partial: bool = False) -> Stacked:
        """The problem for a kernel. It is in float32 if a sum or the bias has to follow."""
        stacked = stack(operands, self.axes, self.out_dtype, self.quantize)
        problem, inputs, bias = stacked.problem, stacked.inputs, operands.bias
        if partial or not set(self.axes.bias) <= set(stacked.columns):
            problem = dataclasses.replace(problem, out_dtype="float32")
        elif bias is not None and not serve.is_empty(problem):
            problem = dataclasses.replace(problem, epilogue=Epilogue(bias.dtype.name))
            bias = arrange(bias, self.axes.bias, stacked.columns, self.axes.sizes(operands))
            inputs = {**inputs, "bias": bias.reshape(1, problem.n)}
        return dataclasses.replace(stacked, problem=problem, inputs=inputs)

    def compute(self, platform: str, split: Split, *leaves: jax.Array) -> list[jax.Array]:
        operands, axes, k_axes = self.tree.unflatten(leaves), self.axes, split.get("k", ())
        sizes = axes.sizes(operands)
        stacked = self._stacked(operands, partial=bool(k_axes))
        shape = [sizes[label] for label in stacked.order]
        if serve.is_empty(stacked.problem):
            out = jnp.zeros(shape, jnp.float32)
        else:
            if stacked.converted and platform in GPU_PLATFORMS:
                serve.warn_of_conversion(stacked.converted, "its rows are not a kernel's rows")
            out = serve.serve(stacked.problem, stacked.inputs, platform, self.kernel, k_axes)
        out = arrange(out.reshape(shape), stacked.order, axes.out, sizes)
        bias = None
        if operands.bias is not None and "bias" not in stacked.inputs:
            bias = arrange(operands.bias, axes.bias, axes.out, sizes)
        return [serve.finish(out, k_axes, bias, self.out_dtype)]


@dataclass(frozen=True)
class Transpose(primitive.Operation):
    """Takes the cotangent of a `Product` and the leaves of `b`, and gives that of a dense `a`."""

    tree: Any
    axes: Axes
    dtype: str
    kernel: str | None

    def signature(self, *operands: Any) -> Signature:
        cotangent, b, axes = operands[0], self.tree.unflatten(operands[1:]), self.axes
        shape = (*(cotangent.shape[axes.out.index(label)] for label in axes.a), b.shape[-1])
        result = Result(shape, self.dtype, (*axes.a, "k"))
        return Signature((axes.out, *leaf_labels(b, axes.b)), (result,), leaf_pieces(b, axes.b))

    def compute(self, platform: str, split: Split, *operands: jax.Array) -> list[jax.Array]:
        cotangent, b = dgrad.tied(operands[0], self.tree.unflatten(operands[1:]), platform)
        summed = [label for label in self.axes.b if label not in self.axes.a]
        mesh_axes = tuple(axis for label in summed for axis in split.get(label, ()))
        dtype = "float32" if mesh_axes else self.dtype
        partial = dgrad.pull_back(cotangent, b, self.axes, dtype, platform, self.kernel)
        return [serve.finish(partial, mesh_axes, None, self.dtype)]


def _bias_tangent(tangent: jax.Array, axes: Axes, out: jax.Array) -> jax.Array:
    """Spreads a bias's tangent over `out`, in float32 so that its transpose sums in float32."""
    tangent = primitive.vary_alike(tangent, out)[0].astype(jnp.float32)
    kept = [label for label in axes.out if label in axes.bias]
    spread = lax.broadcast_in_dim(
        tangent.transpose([axes.bias.index(label) for label in kept]),
        out.shape,
        [axes.out.index(label) for label in kept],
        out_sharding=explicit_sharding(out),
    )
    return spread.astype(out.dtype)


def _product_jvp(primals: Any, tangents: Any, *, operation: Product) -> Any:
    (out,) = matmul_p.bind(*primals, operation=operation)
    operands, terms = operation.tree.unflatten(primals), []
    if not isinstance(operands.a, FP4Array) and not is_zero(tangents[0]):
        # Straight through the quantiser, if there is one.
        linear = Operands(tangents[0], operands.b)
        axes = dataclasses.replace(operation.axes, bias=())
        kernel = dgrad.kernel_for_tangents(operation.kernel)
        terms.append(product(linear, axes, operation.out_dtype, kernel=kernel))
    if operands.bias is not None and not is_zero(tangents[-1]):
        terms.append(_bias_tangent(tangents[-1], operation.axes, out))
    return [out], [add_tangents(terms, out)]


def _product_transpose(cotangents: Any, *leaves: Any, operation: Product) -> Any:
    a, b, _, bias = operation.tree.unflatten(leaves)
    dgrad.check_linear(a, bias, operation.quantize)
    rest = [None] * (len(leaves) - 1)
    if is_zero(cotangents[0]):
        return [None, *rest]
    pulled = _pull_back(cotangents[0], b, operation.axes, a.aval.dtype.name, operation.kernel)
    return [place_like(pulled, a.aval), *rest]


def _transpose_transpose(cotangents: Any, linear: Any, *leaves: Any, operation: Transpose) -> Any:
    rest = [None] * len(leaves)
    if is_zero(cotangents[0]):
        return [None, *rest]
    operands = Operands(cotangents[0], operation.tree.unflatten(leaves))
    pushed = product(operands, operation.axes, linear.aval.dtype.name, kernel=operation.kernel)
    return [place_like(pushed, linear.aval), *rest]


def _product_batch(leaves: Any, dims: Any, *, operation: Product) -> Any:
    """The mapped axis is one more label: of M if only `a` has it, of N or the batch if `b` does."""
    size = next(x.shape[dim] for x, dim in zip(leaves, dims, strict=True) if dim is not None)
    (a, b, a_global, bias), axes = operation.tree.unflatten(leaves), operation.axes
    label, at = _new_label(axes), 0
    # Leaves that are not mapped have no axis; -1 marks them, since None is no leaf.
    a_dims, b_dims, global_dim, bias_dim = operation.tree.unflatten(
        [-1 if dim is None else dim for dim in dims]
    )
    maps_a, maps_b, maps_bias = (
        max(jax.tree.leaves(part), default=-1) >= 0
        for part in ((a_dims, global_dim), b_dims, bias_dim)
    )
    a_labels, b_labels, bias_labels = axes.a, axes.b, axes.bias
    in_place = maps_a and not (maps_b or isinstance(a, FP4Array) or a_global is not None)
    if in_place and 0 < a_dims <= len(axes.a):
        a_labels = (*axes.a[:a_dims], label, *axes.a[a_dims:])
        at = axes.out.index(axes.a[a_dims - 1]) + 1
    elif maps_a or not maps_b:
        (a, a_global), a_labels = lift((a, a_global), (a_dims, global_dim), size), (label, *axes.a)
    if maps_b:
        b, b_labels = lift(b, b_dims, size), (label, *axes.b)
    if maps_bias:
        bias, bias_labels = lift(bias, bias_dim, size), (label, *axes.bias)
    axes = Axes(a_labels, b_labels, (*axes.out[:at], label, *axes.out[at:]), bias_labels)
    operands = Operands(a, b, a_global, bias)
    return [product(operands, axes, operation.out_dtype, operation.quantize, operation.kernel)], [
        at
    ]


def _transpose_batch(operands: Any, dims: Any, *, operation: Transpose) -> Any:
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    dims, axes = [-1 if dim is None else dim for dim in dims], operation.axes
    label, leaves, b_labels = _new_label(axes), operands[1:], axes.b
    if max(dims[1:]) >= 0:
        leaves, b_labels = lift(list(leaves), dims[1:], size), (label, *axes.b)
    cotangent = operands[0]
    cotangent = lax.broadcast(cotangent, (size,)) if dims[0] < 0 else lift(cotangent, dims[0], size)
    axes = Axes((label, *axes.a), b_labels, (label, *axes.out))
    b = operation.tree.unflatten(leaves)
    return [_pull_back(cotangent, b, axes, operation.dtype, operation.kernel)], [0]


def _new_label(axes: Axes) -> str:
    return f"mapped{len(axes.out)}"


ad.primitive_jvps[matmul_p] = _product_jvp
ad.primitive_transposes[matmul_p] = _product_transpose
batching.primitive_batchers[matmul_p] = _product_batch
ad.primitive_jvps[transpose_p] = functools.partial(linear_jvp, transpose_p)
ad.primitive_transposes[transpose_p] = _transpose_transpose
batching.primitive_batchers[transpose_p] = _transpose_batch
