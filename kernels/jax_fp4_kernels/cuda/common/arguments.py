"""The macros and arguments that product.cuh asks of every matmul kernel."""

import math

from jax_fp4_kernels.core.plan import NULL, Argument, Pointer, i32, i64
from jax_fp4_kernels.core.problem import Matmul, ceil_div, most_group_tiles
from jax_fp4_kernels.cuda.common import activations
from jax_fp4_kernels.cuda.common.role import role
from jax_fp4_kernels.cuda.common.staged import Staged


def stored_shape(p: Matmul) -> tuple[int, int]:
    """The rows of a matrix of weights, and the length of the axis that has their blocks."""
    return (p.k, p.n) if role(p).transposed else (p.n, p.k)


def blocks(p: Matmul) -> int:
    """The scale blocks in a stored row of the weights."""
    return ceil_div(stored_shape(p)[1], p.b.format.block_size)


def scales_along_sum(p: Matmul) -> bool:
    """Whether the weights' global scale varies along the sum, and so cannot wait for its end."""
    return role(p).transposed and p.b.global_scale == "row"


def scale_alignment(p: Matmul) -> int:
    """The bytes, up to 16, that every plain row of scales starts at a multiple of."""
    return math.gcd(blocks(p), 16)


def has_skewed_scales(p: Matmul) -> bool:
    """Whether some rows of scales start inside a word."""
    return p.b.layout == "plain" and scale_alignment(p) < 4


def slots(p: Matmul, tokens: int) -> int:
    """The token tiles of one batch entry, or the most that any group sizes need."""
    if role(p).by_id:
        return p.m
    return most_group_tiles(p.m, p.batch, tokens) if p.grouped else ceil_div(p.m, tokens)


def tiles(p: Matmul, rows: int, tokens: int) -> int:
    """The tiles of so many rows and tokens that cover the whole product."""
    return ceil_div(p.n, rows) * slots(p, tokens) * (1 if p.grouped else p.batch)


def typical_tokens(p: Matmul) -> int:
    """The tokens that one weight matrix meets, if groups are about even."""
    return ceil_div(p.m, p.batch) if p.grouped else p.m


def matrix_bytes(p: Matmul) -> tuple[int, int]:
    """The bytes of one weight matrix's codes and of its scales."""
    data, scales, *_ = p.b.buffers("b", p.batch, *stored_shape(p))
    return math.prod(data.shape[1:]), math.prod(scales.shape[1:])


def product_macros(p: Matmul, a: Staged, tokens: int, form: str) -> dict[str, object]:
    joined = role(p)
    is_copied = joined.rows == "gathered" and activations.conversions(p, form)
    return {
        "FORMAT": p.b.dtype,
        "LAYOUT": p.b.layout,
        "X_FORMAT": a.operand.dtype,
        "TERMS": activations.terms(p),
        "TOKENS": tokens,
        "GROUPED": p.grouped,
        "BATCHED": p.batch > 1,
        "OUT_DTYPE": p.out_dtype,
        "BIAS_DTYPE": p.epilogue.bias or "none",
        "ACTIVATION": p.epilogue.activation or "linear",
        "X_GLOBAL": a.operand.global_scale is not None,
        "W_GLOBAL": p.b.global_scale is not None and not scales_along_sum(p),
        "ROW_SCALES": scales_along_sum(p),
        "TRANSPOSED": joined.transposed,
        "EVEN_N": p.n % 2 == 0,
        "ROWS": "sorted" if is_copied else joined.rows,
        "CHOICES": joined.choices if joined.by_id else 1,
        "ROUTE_DTYPE": joined.route_dtype,
        "PERMUTED_OUT": joined.permuted_out,
        "PADDING": -(p.n // 2) % activations.PERMUTED_RUN * joined.permuted_out,
        "FOLLOWED": joined.followed,
    }


def product_arguments(p: Matmul, a: Staged, tokens: int) -> tuple[Argument, ...]:
    numbers = (
        *a.operand.global_strides(p.m),
        *p.b.global_strides(stored_shape(p)[0]),
        a.operand.batched,
        p.b.batched,
        p.batch,
        p.m,
        p.n,
        blocks(p),
        slots(p, tokens),
    )
    return (
        Pointer("b"),
        Pointer("b_scales"),
        Pointer("b_global") if p.b.global_scale else NULL,
        Pointer("bias") if p.epilogue.bias else NULL,
        Pointer("out"),
        a.scales,
        a.global_scale,
        Pointer("group_sizes") if p.grouped else NULL,
        i64(matrix_bytes(p)[1]),
        *map(i32, numbers),
        Pointer("routes") if role(p).rows in ("gathered", "combined") else NULL,
        i32(stored_shape(p)[0]),
    )
