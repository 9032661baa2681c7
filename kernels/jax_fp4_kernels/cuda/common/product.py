"""The host's side of product.cuh: the shapes, macros and arguments of every matmul kernel."""

import math
from typing import Protocol

from jax_fp4_kernels.core.expression import Expression
from jax_fp4_kernels.core.plan import NULL, Argument, Pointer, i32, i64
from jax_fp4_kernels.core.problem import Dgrad, Matmul, ceil_div, most_group_tiles
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.cuda.common import activations, printer
from jax_fp4_kernels.cuda.common.variant import variant


class Tile(Protocol):
    """The part of a configuration that every kernel has. config.cuh explains the three sizes."""

    @property
    def block_m(self) -> int: ...

    @property
    def block_n(self) -> int: ...

    @property
    def block_k(self) -> int: ...


def stored_shape(p: Matmul) -> tuple[int, int]:
    """The stored rows in a matrix of weights, and their length, along which the blocks run."""
    return (p.k, p.n) if variant(p).b_transposed else (p.n, p.k)


def matrix_rows(p: Matmul) -> int:
    """The stored rows in a matrix of the first array of weights."""
    return p.parts[0] if p.parts else stored_shape(p)[0]


def pairing(p: Matmul) -> str | None:
    return p.epilogue.function.pairing if p.epilogue.function else None


def _result_parts(p: Matmul) -> tuple[int, ...]:
    """The product's columns that go to each of its results."""
    return p.parts if p.parts and not p.epilogue.is_gated else (p.n,)


def n_tiles(p: Matmul, block_n: int) -> int:
    """The tiles along N. Each result begins a new one."""
    return sum(ceil_div(n, block_n) for n in _result_parts(p))


def scale_blocks(p: Matmul) -> int:
    """The scale blocks in a stored row of the weights."""
    return ceil_div(stored_shape(p)[1], p.b.format.block_size)


def has_global_along_sum(p: Matmul) -> bool:
    """Whether the weights' global scale varies along the sum, so that the epilogue is too late."""
    return variant(p).b_transposed and p.b.global_scale == "row"


def scale_alignment(p: Matmul) -> int:
    """The alignment in bytes, up to 16, of every stored row of scales in the plain layout."""
    return math.gcd(scale_blocks(p), 16)


def has_unaligned_scales(p: Matmul) -> bool:
    """Whether some stored rows of scales start inside a 32-bit word."""
    return p.b.layout == "plain" and scale_alignment(p) < 4


def m_tiles(p: Matmul, block_m: int) -> int:
    """The tiles along M: in one batch entry, or the most that any group sizes need."""
    if variant(p).reads_expert_ids:
        return p.m
    return most_group_tiles(p.m, p.batch, block_m) if p.grouped else ceil_div(p.m, block_m)


def tiles(p: Matmul, tile: Tile) -> int:
    """The tiles that cover the whole result, whatever the group sizes."""
    return n_tiles(p, tile.block_n) * m_tiles(p, tile.block_m) * (1 if p.grouped else p.batch)


def rows_per_matrix(p: Matmul) -> int:
    """The rows that meet one matrix of weights, if the groups are about equal."""
    return ceil_div(p.m, p.batch) if p.grouped else p.m


def matrix_bytes(p: Matmul) -> tuple[int, int]:
    """The bytes of the codes and of the scales in one matrix of weights."""
    data, scales, *_ = p.b.buffers("b", p.batch, *stored_shape(p))
    return math.prod(data.shape[1:]), math.prod(scales.shape[1:])


def why_not_layout(p: Matmul) -> str | None:
    """The refusal of a kernel that reads each stored row as consecutive bytes."""
    if p.b.layout == "aiter":
        return "needs weights in the plain or blocked layout; jax_fp4.prepare converts them"
    return None


def why_not_async_copy(p: Matmul) -> str | None:
    """The refusal of a kernel that copies the weights to shared memory 16 bytes at a time."""
    if scale_blocks(p) * p.b.format.block_size % 32:
        return f"needs NVFP4 weights whose K is a multiple of 32, got K={p.k}; pad K with zeros"
    return why_not_layout(p)


def why_not_unsorted(p: Matmul) -> str | None:
    """The refusal of a kernel whose tile has several rows, which must all use one expert."""
    return "needs tokens sorted by expert" if variant(p).reads_expert_ids else None


def why_not_permuted(p: Matmul) -> str | None:
    """The refusal of a kernel that has no main loop for permuted activations."""
    return "cannot read activations that are permuted along K" if variant(p).permuted_a else None


def why_not_dgrad(p: Dgrad) -> str | None:
    """The refusals that both kernels for the backward pass share."""
    if p.dtype != "bfloat16":
        return f"needs a bfloat16 cotangent, got {p.dtype}"
    if p.b.layout not in ("plain", "blocked"):
        return f"cannot read the layout {p.b.layout!r}"
    if p.n % 8 or p.k % 32:
        return f"needs N % 8 == 0 and K % 32 == 0, got N={p.n}, K={p.k}"
    if p.batch > 1 and not p.b.batched:
        return "needs a matrix of weights for each batch entry"
    return None


def macros(name: str, p: Matmul, a: Staged, tile: Tile) -> dict[str, object]:
    """The parameters in config.cuh, for the staged activations `a`."""
    v = variant(p)
    # A launch that converts the activations also gives each row of the product its own copy.
    is_gathered_already = v.routing == "gathered" and a.steps
    is_repeated_already = v.routing == "repeated" and a.steps
    return {
        "KERNEL_NAME": name,
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "BATCHED": p.batch > 1,
        "GROUPED": p.grouped,
        "HAS_SUCCESSOR": v.has_successor,
        "A_DTYPE": a.operand.dtype,
        "A_TERMS": a.terms,
        "A_GLOBAL": a.operand.global_scale is not None,
        "B_FORMAT": p.b.dtype,
        "B_LAYOUT": p.b.layout,
        "B_GLOBAL": p.b.global_scale is not None and not has_global_along_sum(p),
        "B_GLOBAL_RUN": p.b.global_run,
        "B_TRANSPOSED": v.b_transposed,
        "B_GLOBAL_ALONG_SUM": has_global_along_sum(p),
        "OUT_DTYPE": p.out_dtype,
        "BIAS_DTYPE": p.epilogue.bias or "none",
        "PAIRING": {None: "unpaired", "halves": "halves", "interleaved": "alternate"}[pairing(p)],
        "EVEN_N": all(n % 2 == 0 for n in _result_parts(p)),
        "PERMUTED_OUT": v.permuted_out,
        "OUT_PADDING": -p.out_columns % activations.PERMUTED_RUN if v.permuted_out else 0,
        "ROUTING": "sorted" if is_gathered_already else v.routing,
        "TOP_K": v.top_k if v.reads_expert_ids and not is_repeated_already else 1,
        "ROUTER_DTYPE": v.router_dtype,
    }


def generated(
    p: Matmul, prologue: Expression | None = None, row_factor: int | None = None
) -> dict[str, str]:
    """The kernel's generated.cuh. `prologue` is for a kernel that evaluates one itself."""
    function, results = p.epilogue.function, _result_parts(p)
    return printer.header(
        arrays=len(p.part_columns),
        parts=results if len(results) > 1 else (),
        epilogue=function.expression if function else None,
        prologue=prologue,
        row_factor=row_factor,
    )


def arguments(p: Matmul, a: Staged, tile: Tile) -> tuple[Argument, ...]:
    """The values of PRODUCT_PARAMETERS in product.cuh."""
    numbers = (
        *a.operand.global_strides(p.m),
        *p.b.global_strides(matrix_rows(p)),
        a.operand.batched,
        p.b.batched,
        p.batch,
        p.m,
        p.n,
        scale_blocks(p),
        m_tiles(p, tile.block_m),
    )
    first, *further = (
        (
            Pointer(f"b{part}"),
            Pointer(f"b{part}_scales"),
            Pointer(f"b{part}_global") if p.b.global_scale else NULL,
            Pointer(f"bias{part}") if p.epilogue.bias else NULL,
        )
        for part in p.part_columns
    )
    scales = p.b.buffers("b", p.batch, matrix_rows(p), stored_shape(p)[1])[1]
    return (
        *first,
        Pointer("out"),
        a.scales,
        a.global_scale,
        Pointer("group_sizes") if p.grouped else NULL,
        i64(math.prod(scales.shape[1:])),
        *map(i32, numbers),
        Pointer("routes") if variant(p).routing in ("gathered", "combined") else NULL,
        i32(stored_shape(p)[0]),
        *(pointer for array in further for pointer in array),
        *(Pointer(buffer.name) for buffer in (*p.results[1:], *p.epilogue_inputs)),
    )
