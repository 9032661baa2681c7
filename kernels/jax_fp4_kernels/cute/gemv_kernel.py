"""cute_nvfp4_gemv: NVFP4 `a [batch, 1, K]` times NVFP4 `b [batch, N, K]`, in the CuTe DSL.

Ownership: a thread block computes `block_n` columns of one batch entry's result. Its threads stride
  along K, each taking a chunk of one or two scale blocks. Their sums are added through shuffles and
  then shared memory, in a fixed order.
Why fast: each weight is read once, straight into registers, 16 bytes at a time. The next
  iteration's loads sit under a branch of their own, so the assembler issues them together instead
  of spreading them through the decoding. Each chunk of `a` is decoded once for all the columns.
Exactness: a block's dot product is exact, and so is its product with the two scales. Blackwell
  widens to float16 in hardware, where a sum of eight products needs at most 11 bits. Hopper looks
  up twice each value, an integer, and sums with dp4a.

Importing this module imports the DSL.
"""

import inspect
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint8, Uint16, Uint32, const_expr, cute
from cutlass.cute.runtime import make_ptr

from jax_fp4_kernels.cute.variant import MAX_WARPS, Variant

_DTYPES = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "float32": Float32}
# Version 4.8, which vLLM and SGLang pin, has no way to say that inline PTX may be moved.
_CAN_BE_PURE = "has_side_effects" in inspect.signature(cute.arch.inline_ptx).parameters
_PURE = {"has_side_effects": False} if _CAN_BE_PURE else {}


def _ptx(code: str, results: list[type], *operands: Any) -> Any:
    return cute.arch.inline_ptx(
        f"{{\n{code}\n}}",
        write_only_types=results,
        read_only_args=list(operands),
        **_PURE,
    )


class _HardwareDot:
    """Dot products on Blackwell, which decodes a block to eight pairs of float16."""

    unit = 1.0

    @staticmethod
    def decode(words: list[Uint32]) -> list[Uint32]:
        code = ".reg .b8 b0, b1, b2, b3; mov.b32 {b0, b1, b2, b3}, {$r0};" + "".join(
            f"cvt.rn.f16x2.e2m1x2 {{$w{i}}}, b{i};" for i in range(4)
        )
        return [pair for word in words for pair in _ptx(code, [Uint32] * 4, word)]

    @classmethod
    def dot(cls, a: list[Uint32], words: list[Uint32]) -> Float32:
        first, *rest = zip(a, cls.decode(words), strict=True)
        total = _ptx("mul.rn.f16x2 {$w0}, {$r0}, {$r1};", [Uint32], *first)
        for x, y in rest:
            total = _ptx("fma.rn.f16x2 {$w0}, {$r0}, {$r1}, {$r2};", [Uint32], x, y, total)
        low, high = _widen(total)
        return low + high


class _SoftwareDot:
    """Dot products on Hopper, which decodes a block to 16 signed bytes, each twice its element."""

    unit = 0.25

    @staticmethod
    def _split(words: list[Uint32]) -> list[tuple[Uint32, Uint32]]:
        """The magnitudes of the positive elements and of the negative ones, four to a word.

        A selector nibble with its top bit set gives the sign of a table entry, which is zero.
        """
        code = "prmt.b32 {$w0}, 0x03020100, 0x0C080604, {$r0};"
        return [
            (_ptx(code, [Uint32], word >> shift), _ptx(code, [Uint32], (word ^ _SIGNS) >> shift))
            for word in words
            for shift in (0, 16)
        ]

    @classmethod
    def decode(cls, words: list[Uint32]) -> list[Uint32]:
        guard = Uint32(0x80808080)  # Keeps a borrow within its byte.
        return [((plus | guard) - minus) ^ guard for plus, minus in cls._split(words)]

    @classmethod
    def dot(cls, a: list[Uint32], words: list[Uint32]) -> Float32:
        code = "dp4a.s32.s32 {$w0}, {$r0}, {$r1}, {$r2};"
        gains = losses = Int32(0)
        for x, (plus, minus) in zip(a, cls._split(words), strict=True):
            gains = _ptx(code, [Int32], x, plus, gains)
            losses = _ptx(code, [Int32], x, minus, losses)
        return Float32(gains - losses)


_SIGNS = Uint32(0x88888888)


def _widen(pair: Uint32) -> tuple[Float32, Float32]:
    code = ".reg .b16 l, h; mov.b32 {l, h}, {$r0}; cvt.f32.f16 {$w0}, l; cvt.f32.f16 {$w1}, h;"
    return _ptx(code, [Float32, Float32], pair)


def _decode_scales(scales: Uint16) -> tuple[Float32, Float32]:
    """Two E4M3 block scales, ignoring their sign bits."""
    code = ".reg .b16 s; and.b16 s, {$r0}, 0x7F7F; cvt.rn.f16x2.e4m3x2 {$w0}, s;"
    return _widen(_ptx(code, [Uint32], scales))


def _load(address: Int64, dtype: Any, count: int) -> cute.TensorSSA:
    """`count` values from an address that is a multiple of their total size."""
    size = count * dtype.width // 8
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=size)
    return cute.make_tensor(pointer, cute.make_layout(count)).load()


def _fetch(
    sources: list[tuple[Int64, Int64, Int32]],
    block: Int32,
    chunk: int,
    words: Any,
    scales: Any,
) -> None:
    """Loads a chunk of each source: the addresses of its codes and scales, and `tile_bytes`."""
    for i, (codes_at, scales_at, tile_bytes) in enumerate(sources):
        words[None, i].store(_load(codes_at + Int64(block) * 8, Uint32, 2 * chunk))
        address = scales_at + (Int64(block >> 2) * tile_bytes + (block & 3))
        dtype = Uint16 if chunk == 2 else Uint8
        scales[i] = Uint16(dtype(_load(address, dtype, 1)[0]))


def _element(start: Any, index: Int64) -> Any:
    return cute.make_tensor(start + index, cute.make_layout(1))


@cute.jit
def _scale_offset(column: Int32, blocks: Int32, tile_bytes: Int32) -> Int64:
    """Where a column's scales start. Groups of four lie 4 bytes apart, or 512 if blocked."""
    offset = Int64(column) * blocks
    if tile_bytes == 512:
        strip = Int64(column >> 7) * ((blocks + 3) >> 2) * 512
        offset = strip + ((column & 31) * 16 + ((column >> 5) & 3) * 4)
    return offset


@cute.kernel
def _gemv(
    a: cute.Pointer,
    a_scales: cute.Pointer,
    a_global: cute.Pointer,
    b: cute.Pointer,
    b_scales: cute.Pointer,
    b_global: cute.Pointer,
    bias: cute.Pointer | None,
    out: cute.Pointer,
    a_stride: Int64,
    a_scales_stride: Int64,
    b_stride: Int64,
    b_scales_stride: Int64,
    a_global_stride: Int32,
    b_global_stride: Int32,
    b_global_column_stride: Int32,
    a_tile_bytes: Int32,
    b_tile_bytes: Int32,
    n: Int32,
    blocks: Int32,
    v: Constexpr,
) -> None:
    method = _HardwareDot if const_expr(v.hardware_decode) else _SoftwareDot
    decode, dot, unit = method.decode, method.dot, method.unit
    thread, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
    first_column, matrix = cute.arch.block_idx()[0] * v.block_n, Int64(cute.arch.block_idx()[1])
    sources = []
    for r in cutlass.range_constexpr(v.block_n):
        source = cutlass.min(first_column + r, n - 1)  # Columns past N repeat the last.
        codes_at = b.toint() + matrix * b_stride + Int64(source) * blocks * 8
        scales_at = b_scales.toint() + matrix * b_scales_stride
        sources.append(
            (codes_at, scales_at + _scale_offset(source, blocks, b_tile_bytes), b_tile_bytes)
        )
    sources.append(
        (a.toint() + matrix * a_stride, a_scales.toint() + matrix * a_scales_stride, a_tile_bytes)
    )
    words = cute.make_rmem_tensor((2 * v.chunk, v.block_n + 1), Uint32)
    scales = cute.make_rmem_tensor(v.block_n + 1, Uint16)
    sums = cute.make_rmem_tensor(v.block_n, Float32)
    sums.fill(0.0)
    cute.arch.griddepcontrol_wait()

    # Chunks past the end repeat the last one too, with a factor of zero.
    own, stride, last = thread * v.chunk, threads * v.chunk, blocks - v.chunk
    _fetch(sources, cutlass.min(own, last), v.chunk, words, scales)
    for base in cutlass.range(0, blocks, stride, unroll=1):
        codes = [[Uint32(words[i, r]) for i in range(2 * v.chunk)] for r in range(v.block_n + 1)]
        factors = [_decode_scales(Uint16(scales[r])) for r in range(v.block_n + 1)]
        if base + stride < blocks:
            _fetch(sources, cutlass.min(base + stride + own, last), v.chunk, words, scales)
        counts = Float32(base + own < blocks) * unit
        for i in cutlass.range_constexpr(v.chunk):
            x, x_factor = decode(codes[-1][2 * i : 2 * i + 2]), factors[-1][i] * counts
            for r in cutlass.range_constexpr(v.block_n):
                sums[r] += dot(x, codes[r][2 * i : 2 * i + 2]) * (x_factor * factors[r][i])

    shared = cute.arch.alloc_smem(Float32, MAX_WARPS * v.block_n)
    by_warp = cute.make_tensor(shared, cute.make_layout((v.block_n, MAX_WARPS)))
    for r in cutlass.range_constexpr(v.block_n):
        warp_sum = cute.arch.warp_reduction_sum(sums[r])
        if thread & 31 == 0:
            by_warp[r, thread >> 5] = warp_sum
    cute.arch.sync_threads()

    column = first_column + thread
    if thread < v.block_n and column < n:
        total = Float32(0.0)
        for warp in cutlass.range(threads >> 5, unroll=1):
            total += by_warp[thread, warp]
        a_scale, b_scale = Float32(1.0), Float32(1.0)
        if a_global.toint() != 0:
            a_scale = _element(a_global, matrix * a_global_stride)[0]
        if b_global.toint() != 0:
            b_scale = _element(
                b_global, matrix * b_global_stride + column * b_global_column_stride
            )[0]
        both = a_scale * b_scale
        if both >= 2.0**-126 and both <= 2.0**127:
            total *= both
        else:  # Each scale is a normal float32, but their product is out of range.
            total = total * a_scale * b_scale
        if const_expr(v.bias_dtype is not None):
            total += Float32(_element(bias, Int64(column))[0])
        result = _element(out, matrix * n + column)
        result[0] = total.to(_DTYPES[v.out_dtype])


_gemv.set_name_prefix("cute_nvfp4_gemv", remove_cutlass_symbol=True, keep_mangled_name=False)


@cute.jit
def _launch(pointers: tuple, strides: tuple, sizes: tuple, shape: tuple, v: Constexpr) -> None:
    """Never run: the DSL compiles a kernel only as part of a host function.

    The shape of the launch must stay an argument, or the kernel is compiled for that one shape.
    """
    _gemv(*pointers, *strides, *sizes, v).launch(
        grid=(shape[0], shape[1], 1),
        block=(shape[2], 1, 1),
        max_number_threads=(32 * MAX_WARPS, 1, 1),
    )


def compile_gemv(variant: Variant, options: str) -> Any:
    """Without a bias, the kernel has no parameter for one."""
    bias, out = _DTYPES.get(variant.bias_dtype or ""), _DTYPES[variant.out_dtype]
    dtypes = (*(Uint8, Uint8, Float32) * 2, bias, out)
    pointers = tuple(t and make_ptr(t, 0, cutlass.AddressSpace.gmem) for t in dtypes)
    integers = (tuple(t(0) for _ in range(n)) for t, n in ((Int64, 4), (Int32, 7), (Int32, 3)))
    return cute.compile(_launch, pointers, *integers, variant, options=options)
