"""What a kernel is asked to compute, and the exact buffers that it is given.

Buffers are row-major and 16-byte aligned. No size is zero: the caller answers empty problems.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

from jax_fp4_kernels.core.expression import Expression, Function
from jax_fp4_kernels.core.format import FORMATS, Format

ITEMSIZE = {"uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4}


def ceil_div(n: int, m: int) -> int:
    return -(-n // m)


def round_up(n: int, m: int) -> int:
    return ceil_div(n, m) * m


def most_group_tiles(m: int, groups: int, height: int) -> int:
    """The most tiles of `height` rows that any group sizes need.

    Each group may end in a partial tile, and so may the rows beyond the groups.
    """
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
        global_run: with "row", how many consecutive rows share each factor. It exceeds 1 only for
            the `b` of a product that has joined several matrices, such as attention heads.
    """

    dtype: str
    layout: str = "plain"
    batched: bool = False
    global_scale: str | None = None
    global_run: int = 1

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
            runs = rows // self.global_run
            extents = {"tensor": (1, 1), "matrix": (count, 1), "row": (count, runs)}
            found.append(Buffer(f"{name}_global", "float32", extents[self.global_scale]))
        return tuple(found)

    def global_strides(self, rows: int) -> tuple[int, int]:
        """Element strides of the global scale, by batch entry and by run of rows."""
        if self.global_scale == "row":
            return rows // self.global_run * self.batched, 1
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
    """The optional steps between a product's global scales and its rounding, in order.

    XLA runs a step behind every kernel that does not list it in `Kernel.fuses`.

    Attributes:
        bias: the dtype of the buffer `bias`, which has a row for each expert, or one in all.
        function: elementwise arithmetic, whose inputs are the buffers `epilogue0`, `epilogue1`
            and so on. It also applies to the zeros in the rows beyond the groups.
    """

    bias: str | None = None
    function: Function | None = None

    @property
    def is_gated(self) -> bool:
        """Whether the result has half as many columns as the product."""
        return self.function is not None and self.function.pairing is not None

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(f.name for f in fields(self) if getattr(self, f.name) is not None)

    def split(self, known: Collection[str]) -> tuple["Epilogue", "Epilogue"]:
        """The steps before the first that is not `known`, and the rest."""
        steps: list[tuple[str, Any]] = [(step, getattr(self, step)) for step in self.steps]
        cut = next((i for i, (step, _) in enumerate(steps) if step not in known), len(steps))
        return Epilogue(**dict(steps[:cut])), Epilogue(**dict(steps[cut:]))


@dataclass(frozen=True)
class Matmul:
    """`out[l] = epilogue(a[l] @ b[l].T * global scales)`, for `a [m, k]` and FP4 `b [n, k]`.

    When `grouped`, `b` has `batch` experts and `a` and `out` are single matrices, whose rows go to
    the experts in turn as `group_sizes` says. Sizes are clamped to zero and to the rows left, and
    rows beyond the groups are zero.

    Attributes:
        round_b_to_fp8: whether the kernel may round each weight to E4M3's precision.
        prologue: computes the dense `a`, which is then no buffer, from the buffers `prologue0`,
            `prologue1` and so on. Its values have at least the precision of `a.dtype`.
        parts: if the weights lie in several arrays, the columns of each, which add up to `n`. The
            first has the usual buffers, and part 1 has `b1`, `b1_scales`, `b1_global`, `bias1` and
            `out1`. With a function there are two parts, which are its halves, and one result.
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
    round_b_to_fp8: bool = False
    prologue: Expression | None = None
    parts: tuple[int, ...] = ()

    @property
    def a_values(self) -> str:
        """The type of the values of `a` that enter the product."""
        return self.a.dtype if self.quantize_a is None else self.quantize_a.format

    @property
    def matrices_read(self) -> float:
        """The expected number of weight matrices read, if rows pick their groups at random."""
        if self.grouped:
            return self.batch * (1 - (1 - 1 / self.batch) ** self.m)
        return self.batch if self.b.batched else 1

    @property
    def a_matrices(self) -> int:
        return self.batch if self.a.batched else 1

    @property
    def out_matrices(self) -> int:
        return 1 if self.grouped else self.batch

    @property
    def out_columns(self) -> int:
        """The columns of the result, or of all its parts together."""
        return self.n // 2 if self.epilogue.is_gated else self.n

    @property
    def part_columns(self) -> dict[str, int]:
        """The columns of each array of weights, by the suffix of its buffers' names."""
        return {str(i or ""): n for i, n in enumerate(self.parts or (self.n,))}

    @property
    def prologue_inputs(self) -> tuple[Buffer, ...]:
        found = _expression_buffers("prologue", self.prologue, self.a_matrices * self.m, self.k)
        matrix = Buffer(f"prologue{len(found)}", "float32", (self.rotation, self.rotation))
        return (*found, matrix) if self.rotation else found

    @property
    def rotation(self) -> int:
        """The size of the prologue's rotation, or 0 if it has none."""
        return 0 if self.prologue is None else self.prologue.rotation

    @property
    def epilogue_inputs(self) -> tuple[Buffer, ...]:
        expression = self.epilogue.function.expression if self.epilogue.function else None
        rows = self.out_matrices * self.m
        return _expression_buffers("epilogue", expression, rows, self.out_columns)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        found = [*(self.prologue_inputs or self.a.buffers("a", self.batch, self.m, self.k))]
        if self.quantize_a is not None and self.quantize_a.global_scale is not None:
            given = Operand(self.a.dtype, "plain", self.a.batched, self.quantize_a.global_scale)
            found.append(given.buffers("a", self.batch, self.m, self.k)[-1])
        for part, n in self.part_columns.items():
            found += self.b.buffers(f"b{part}", self.batch, n, self.k)
            if self.epilogue.bias is not None:
                shape = (self.batch if self.grouped else 1, n)
                found.append(Buffer(f"bias{part}", self.epilogue.bias, shape))
        if self.grouped:
            found.append(Buffer("group_sizes", "int32", (self.batch,)))
        return (*found, *self.epilogue_inputs)

    @property
    def saved(self) -> tuple[Buffer, ...]:
        """The values of the prologue that are outputs too."""
        saved = () if self.prologue is None else self.prologue.saved
        shape = self.a_matrices * self.m, self.k
        return tuple(Buffer(f"saved{i}", dtype, shape) for i, (_, dtype) in enumerate(saved))

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.results + self.saved

    @property
    def results(self) -> tuple[Buffer, ...]:
        widths = {"": self.out_columns} if self.epilogue.is_gated else self.part_columns
        return tuple(
            Buffer(f"out{part}", self.out_dtype, (self.out_matrices, self.m, width))
            for part, width in widths.items()
        )

    def fusing(self, known: Collection[str]) -> "Matmul":
        """This problem with only the `known` epilogue steps. Others need a float32 result."""
        fused, left = self.epilogue.split(known)
        return replace(self, epilogue=fused, out_dtype="float32") if left.steps else self


def _expression_buffers(
    name: str, expression: Expression | None, rows: int, columns: int
) -> tuple[Buffer, ...]:
    inputs = () if expression is None else expression.inputs
    return tuple(
        Buffer(f"{name}{i}", x.dtype, x.shape(rows, columns)) for i, x in enumerate(inputs)
    )


@dataclass(frozen=True)
class Routing:
    """Each token goes to `choices` of the `experts`. `dtype` is that of the buffer `weights`."""

    experts: int
    choices: int
    dtype: str


@dataclass(frozen=True)
class Mlp:
    """Two products, of which the second takes the result of the first as its `a`.

    The buffers are those of the two products, with "up_" and "down_" before their names, and `out`.
    What the prologue of `up` saves keeps its name.
    `down` has no prologue and no parts. If both are grouped, they share `up_group_sizes`.

    With `routing`, both products are grouped and have a row for each choice of each token, but
    `up_a` and `out` have a row for each token, and there are no group sizes. Then `out[t]` is the
    float32 sum, in the order of `j`, of `weights[t, j]` times the result of expert `experts[t, j]`.
    An id may repeat. One outside the range adds nothing, whatever its weight. In that case `up` has
    no prologue, its function has no input that varies by row, and `down` has no function.
    """

    up: Matmul
    down: Matmul
    routing: Routing | None = None

    @property
    def tokens(self) -> int:
        return self.up.m if self.routing is None else self.up.m // self.routing.choices

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        found = {f"up_{b.name}": b for b in self.up.inputs}
        found |= {
            f"down_{b.name}": b for b in self.down.inputs if b.name not in ("a", "group_sizes")
        }
        if self.routing is not None:
            shape = (self.tokens, self.routing.choices)
            del found["up_group_sizes"]
            found["up_a"] = replace(found["up_a"], shape=(1, self.tokens, self.up.k))
            found["experts"] = Buffer("experts", "int32", shape)
            found["weights"] = Buffer("weights", self.routing.dtype, shape)
        return tuple(replace(buffer, name=name) for name, buffer in found.items())

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (
            Buffer("out", self.down.out_dtype, (self.tokens, self.down.out_columns)),
            *self.up.saved,
        )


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


Problem = Matmul | Mlp | Dgrad | Quantize | Dequantize | ScaledDot
