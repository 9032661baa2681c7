"""What a kernel is asked to compute, and the exact buffers that it is given.

Buffers are row-major and 16-byte aligned. No size is zero: the caller answers empty problems.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace

from jax_fp4_kernels.core.format import FORMATS, Format

ACTIVATIONS = ("silu", "gelu", "gpt_oss")
ITEMSIZE = {"uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4}


def ceil_div(n: int, m: int) -> int:
    return -(-n // m)


def round_up(n: int, m: int) -> int:
    return ceil_div(n, m) * m


def most_group_tiles(m: int, groups: int, height: int) -> int:
    """For any group sizes. Each group, and the rows beyond them, may end in a partial tile."""
    return min(m, (m + (groups + 1) * (height - 1)) // height)


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class Operand:
    """How a stack of `[rows, K]` matrices is stored.

    Attributes:
        dtype: "bfloat16", "float16", "float32", "mxfp4", "nvfp4", or "fp8" (E4M3 bytes with a
            global scale per row).
        layout: "plain", "blocked" or "aiter". Codes past K are zero. Padding scales may hold
            anything, NaN included. "fp8" may also be "interleaved": rows are padded with zeros to
            a multiple of 128, and in each 128 the four-byte word `8 * t + i` lies at `4 * i + t`.
        batched: whether there is a matrix per batch entry or group, or one for all.
        global_scale: None, or what one float32 factor covers: "tensor", "matrix" or "row".
    """

    dtype: str
    layout: str = "plain"
    batched: bool = False
    global_scale: str | None = None

    @property
    def is_fp4(self) -> bool:
        return self.dtype in FORMATS

    @property
    def format(self) -> Format:
        """The format of an FP4 operand."""
        return FORMATS[self.dtype]

    def buffers(self, name: str, batch: int, rows: int, k: int) -> tuple[Buffer, ...]:
        """`name`, then `name_scales` and `name_global` where the operand has them."""
        count = batch if self.batched else 1
        if self.is_fp4:
            data, scales = self._fp4_shapes(rows, k)
            found = [
                Buffer(name, "uint8", (count, *data)),
                Buffer(f"{name}_scales", "uint8", (count, *scales)),
            ]
        else:
            shape = (count, rows, round_up(k, 128) if self.layout == "interleaved" else k)
            found = [Buffer(name, "uint8" if self.dtype == "fp8" else self.dtype, shape)]
        if self.global_scale is not None:
            extents = {"tensor": (1, 1), "matrix": (count, 1), "row": (count, rows)}
            found.append(Buffer(f"{name}_global", "float32", extents[self.global_scale]))
        return tuple(found)

    def global_strides(self, rows: int) -> tuple[int, int]:
        """Element strides of the global scale, by batch entry and by row."""
        if self.global_scale == "row":
            return rows * self.batched, 1
        return int(self.batched and self.global_scale == "matrix"), 0

    def _fp4_shapes(self, rows: int, k: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        blocks = ceil_div(k, self.format.block_size)
        data = (rows, blocks * self.format.block_size // 2)
        if self.layout == "blocked":
            return data, (ceil_div(rows, 128), ceil_div(blocks, 4), 512)
        if self.layout == "aiter":
            tiles = (ceil_div(rows, 16), 2 * ceil_div(k, 64), 256)
            return tiles, (round_up(rows, 256) // 32, ceil_div(blocks, 8), 256)
        return data, (rows, blocks)


@dataclass(frozen=True)
class Quantization:
    """A request to quantise the dense operand `a` inside a product.

    Attributes:
        format: "mxfp4", "nvfp4" or "fp8".
        rule: the scale rule; None for "fp8".
        global_scale: for NVFP4, what the given `a_global` covers (as in `Operand`), or None to
            compute one per row.
    """

    format: str
    rule: str | None = None
    global_scale: str | None = None


@dataclass(frozen=True)
class Epilogue:
    """The steps between a product's global scales and its rounding, in order. None is left out.

    A new step is a field here and a case in `jax_fp4._reference.epilogue`. It then runs in XLA
    behind every kernel that does not list it in `Kernel.fuses`.

    Attributes:
        bias: the dtype of the buffer `bias`, which has a row for each expert, or one in all.
        activation: one of `ACTIVATIONS`. It joins gate and up columns, and so halves N.
    """

    bias: str | None = None
    activation: str | None = None

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(f.name for f in fields(self) if getattr(self, f.name) is not None)

    def split(self, known: Collection[str]) -> tuple["Epilogue", "Epilogue"]:
        """The steps before the first that is not `known`, and the rest."""
        steps = [(step, getattr(self, step)) for step in self.steps]
        cut = next((i for i, (step, _) in enumerate(steps) if step not in known), len(steps))
        return Epilogue(**dict(steps[:cut])), Epilogue(**dict(steps[cut:]))


@dataclass(frozen=True)
class Matmul:
    """`out[l] = epilogue(a[l] @ b[l].T * global scales)`, for `a [m, k]` and FP4 `b [n, k]`.

    When `grouped`, `b` has `batch` experts and `a` and `out` are single matrices, whose rows go to
    the experts in turn as `group_sizes` says. Sizes are clamped to zero and to the rows left, and
    rows beyond the groups are zero.
    """

    batch: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    out_dtype: str
    epilogue: Epilogue = Epilogue()
    quantize_a: Quantization | None = None
    grouped: bool = False

    @property
    def a_values(self) -> str:
        """The type of the values of `a` that enter the product."""
        return self.a.dtype if self.quantize_a is None else self.quantize_a.format

    @property
    def matrices_read(self) -> float:
        """Of the weights. Rows are taken to pick their groups at random."""
        if self.grouped:
            return self.batch * (1 - (1 - 1 / self.batch) ** self.m)
        return self.batch if self.b.batched else 1

    @property
    def a_matrices(self) -> int:
        return self.batch if self.a.batched else 1

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        found = [*self.a.buffers("a", self.batch, self.m, self.k)]
        if self.quantize_a is not None and self.quantize_a.global_scale is not None:
            given = Operand(self.a.dtype, "plain", self.a.batched, self.quantize_a.global_scale)
            found.append(given.buffers("a", self.batch, self.m, self.k)[-1])
        found += self.b.buffers("b", self.batch, self.n, self.k)
        if self.epilogue.bias is not None:
            found.append(
                Buffer("bias", self.epilogue.bias, (self.batch if self.grouped else 1, self.n))
            )
        if self.grouped:
            found.append(Buffer("group_sizes", "int32", (self.batch,)))
        return tuple(found)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        width = self.n if self.epilogue.activation is None else self.n // 2
        return (Buffer("out", self.out_dtype, (1 if self.grouped else self.batch, self.m, width)),)

    def fusing(self, known: Collection[str]) -> "Matmul":
        """What a kernel that knows these epilogue steps can do of it: in float32, if not all."""
        fused, left = self.epilogue.split(known)
        return replace(self, epilogue=fused, out_dtype="float32") if left.steps else self


@dataclass(frozen=True)
class Routing:
    """Each token goes to `choices` of the `experts`. `dtype` is that of the buffer `weights`."""

    experts: int
    choices: int
    dtype: str


@dataclass(frozen=True)
class GatedMlp:
    """A whole layer: `out = activation(x @ gate_up.T + gate_up_bias) @ down.T + down_bias`.

    `x` is `[m, k]`, and the FP4 weights are `gate_up [2 f, k]` and `down [d, f]`. The gated value
    is worked out in float32 and rounded once, to `dtype`, which is that of `x`.

    With `routing`, the weights are `batched` and the biases have a row for each expert. Then
    `out[t]` is the float32 sum, in the order of `j`, of `weights[t, j]` times the result of expert
    `experts[t, j]`. An id may repeat. One outside the range adds nothing, whatever its weight.

    Attributes:
        gate_up_bias, down_bias: the dtypes of those buffers, or None.
    """

    m: int
    k: int
    f: int
    d: int
    dtype: str
    gate_up: Operand
    down: Operand
    out_dtype: str
    activation: str
    gate_up_bias: str | None = None
    down_bias: str | None = None
    routing: Routing | None = None

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        count = 1 if self.routing is None else self.routing.experts
        found = [Buffer("x", self.dtype, (self.m, self.k))]
        for name, rows, k in ("gate_up", 2 * self.f, self.k), ("down", self.d, self.f):
            found += getattr(self, name).buffers(name, count, rows, k)
            if bias := getattr(self, f"{name}_bias"):
                found.append(Buffer(f"{name}_bias", bias, (count, rows)))
        if self.routing is not None:
            shape = (self.m, self.routing.choices)
            found.append(Buffer("experts", "int32", shape))
            found.append(Buffer("weights", self.routing.dtype, shape))
        return tuple(found)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (Buffer("out", self.out_dtype, (self.m, self.d)),)


@dataclass(frozen=True)
class Dgrad:
    """`out[l] = cotangent[l] @ b[l]`, for dense `cotangent [m, n]` and FP4 `b [n, k]`.

    It is the gradient of a `Matmul`'s `a`, and sums along N, across the blocks. `grouped` is as in
    `Matmul`. A global scale for each row varies along the sum, so the weights are rounded to
    `dtype`, the cotangent's, with it. Any other multiplies the float32 sums.
    """

    batch: int
    m: int
    n: int
    k: int
    dtype: str
    b: Operand
    out_dtype: str
    grouped: bool = False

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        shape = (1 if self.grouped else self.batch, self.m, self.n)
        weights = self.b.buffers("b", self.batch, self.n, self.k)
        sizes = (Buffer("group_sizes", "int32", (self.batch,)),) * self.grouped
        return (Buffer("cotangent", self.dtype, shape), *weights, *sizes)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (Buffer("out", self.out_dtype, (1 if self.grouped else self.batch, self.m, self.k)),)


@dataclass(frozen=True)
class Quantize:
    """Dense `x [batch, rows, k]` to the FP4 (or "fp8") operand `q`, which is `batched`.

    `q_global` is an input when `global_given`, and otherwise an output, taken over the finite
    blocks.

    Attributes:
        stochastic: round with random bits, made from the row's entry in `seeds` and the position.
        transposed: `x` is `[batch, k, rows]`.
        hadamard: transform each run of 16 along K before rounding. K is whole blocks. A block
            whose scale byte is 0, as its values are below 2^-124, then gets zero data.
        square_blocks: as many rows as a block has elements share their scales. Not with `hadamard`.
    """

    batch: int
    rows: int
    k: int
    dtype: str
    q: Operand
    rule: str | None
    global_given: bool = False
    stochastic: bool = False
    transposed: bool = False
    hadamard: bool = False
    square_blocks: bool = False

    @property
    def is_rowwise(self) -> bool:
        """Whether each row of `q` is just the rounded row of `x`."""
        return not (self.transposed or self.hadamard or self.square_blocks)

    @property
    def x_shape(self) -> tuple[int, int, int]:
        rows, k = self.rows, self.k
        return (self.batch, k, rows) if self.transposed else (self.batch, rows, k)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        shape = (self.batch, self.rows, self.k)
        found = [Buffer("x", self.dtype, self.x_shape)]
        if self.global_given:
            found.append(self.q.buffers("q", *shape)[-1])
        if self.stochastic:
            found.append(Buffer("seeds", "int32", shape[:2]))
        return tuple(found)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        found = self.q.buffers("q", self.batch, self.rows, self.k)
        return found[:-1] if self.global_given else found


@dataclass(frozen=True)
class Dequantize:
    """The FP4 operand `q`, which is `batched`, to dense `out [batch, rows, k]`."""

    batch: int
    rows: int
    k: int
    q: Operand
    out_dtype: str

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.q.buffers("q", self.batch, self.rows, self.k)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (Buffer("out", self.out_dtype, (self.batch, self.rows, self.k)),)


@dataclass(frozen=True)
class ScaledDot:
    """`out [m, n] = a [m, k] @ b [k, n] * factor`, of dense bfloat16 matrices, rounded once."""

    m: int
    n: int
    k: int

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        a, b = Buffer("a", "bfloat16", (self.m, self.k)), Buffer("b", "bfloat16", (self.k, self.n))
        return a, b, Buffer("factor", "float32", (1,))

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (Buffer("out", "bfloat16", (self.m, self.n)),)


Problem = Matmul | GatedMlp | Dgrad | Quantize | Dequantize | ScaledDot
