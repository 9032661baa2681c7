"""Elementwise arithmetic that runs inside a product's launch, as a prologue or an epilogue.

An expression is evaluated at every element of a matrix. All its values are float32, and a
comparison gives 0 or 1. `jax_fp4._fusion` builds expressions from jaxprs, each kind of kernel
prints them in its own language, and `jax_fp4._reference.expression` evaluates them in XLA.
"""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

# The operations, with the number of operands that each takes. They have the names and the meaning
# of JAX's primitives, so `max` and `min` propagate NaN, and `select_n(p, a, b)` is `b if p else a`.
ARITY = {
    **dict.fromkeys(("neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt"), 1),
    **dict.fromkeys(("tanh", "logistic", "erf", "erfc"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "max", "min"), 2),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), 2),
    "select_n": 3,
}

Extent = Literal["scalar", "row", "column", "matrix"]


@dataclass(frozen=True)
class Input:
    """An array that an expression reads.

    Attributes:
        extent: whether it has a single value, or one for each row, column or element.
        side: in a gated epilogue, an input may have as many columns as the product, which is twice
            as many as the result. This then says which column of each pair is read: 0 or 1.
    """

    extent: Extent
    dtype: str
    side: int | None = None

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Its shape, for a result of `rows` by `columns`."""
        width = columns if self.side is None else 2 * columns
        return (rows if self.varies_by_row else 1, width if self.varies_by_column else 1)

    @property
    def varies_by_row(self) -> bool:
        return self.extent in ("row", "matrix")

    @property
    def varies_by_column(self) -> bool:
        return self.extent in ("column", "matrix")


@dataclass(frozen=True)
class Node:
    """One value of an expression.

    Attributes:
        op: an operation of `ARITY`, or one of these:
            "product": in an epilogue, the product's value. `number` is its side in a gated one.
            "input": the input with this `number`.
            "constant": the float32 whose bits are `number`.
            "sum": in a prologue, the sum of its operand over the row.
        operands: the indices of earlier nodes.
    """

    op: str
    operands: tuple[int, ...] = ()
    number: int = 0

    @property
    def constant(self) -> float:
        return struct.unpack("<f", struct.pack("<I", self.number))[0]


@dataclass(frozen=True)
class Expression:
    """A list of nodes, of which the last is the result.

    Attributes:
        saved: in a prologue, the nodes that are also written to memory, each with its dtype. They
            are values that something else needs too, such as the residual stream.
        rotation: in a prologue, the size R of a float32 matrix by which each run of R elements of
            the result is then multiplied, or 0. The matrix is the buffer after the inputs.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Input, ...] = ()
    saved: tuple[tuple[int, str], ...] = ()
    rotation: int = 0

    @property
    def result(self) -> int:
        return len(self.nodes) - 1

    @property
    def sums(self) -> tuple[int, ...]:
        """The indices of the "sum" nodes. A sum can depend only on those before it."""
        return tuple(i for i, node in enumerate(self.nodes) if node.op == "sum")

    def needed_by(self, index: int) -> list[int]:
        """The nodes that one element of node `index` needs, in order. Sums count as known."""
        needed = {index}
        for i in range(index, -1, -1):
            if i in needed and self.nodes[i].op != "sum":
                needed.update(self.nodes[i].operands)
        return sorted(needed)

    def with_row_factor(self) -> tuple["Expression", int] | None:
        """Writes a prologue as a value that needs no sum, times one factor for each row.

        A kernel can then multiply while it is still summing, and apply the factor afterwards. That
        is so for RMSNorm, but not for LayerNorm, which gives None.

        Returns:
            An expression whose result is that value, and the index of the factor among its nodes.
        """
        nodes = list(self.nodes)

        def append(node: Node) -> int:
            nodes.append(node)
            return len(nodes) - 1

        def needs_sums(index: int) -> bool:
            return not set(self.sums).isdisjoint(self.needed_by(index))

        def varies_along_row(index: int) -> bool:
            read = (self.nodes[i] for i in self.needed_by(index))
            return any(n.op == "input" and self.inputs[n.number].varies_by_column for n in read)

        one = append(Node("constant", number=0x3F800000))

        def combine(op: str, left: int, right: int) -> int:
            if right == one or (left == one and op == "mul"):
                return left if right == one else right
            return append(Node(op, (left, right)))

        def split(index: int) -> tuple[int, int] | None:
            node = self.nodes[index]
            if not needs_sums(index):
                return index, one
            if not varies_along_row(index):
                return one, index
            if node.op not in ("mul", "div"):
                return None
            left, right = map(split, node.operands)
            if left is None or right is None:
                return None
            return combine(node.op, left[0], right[0]), combine(node.op, left[1], right[1])

        found = split(self.result)
        if (
            found is None
            or self.saved
            or self.rotation
            or any(needs_sums(self.nodes[i].operands[0]) for i in self.sums)
        ):
            return None
        append(nodes[found[0]])
        return Expression(tuple(nodes), self.inputs), found[1]

    def statements(
        self, index: int, templates: Mapping[str, str], leaf: Callable[[Node], str]
    ) -> Iterator[tuple[str, str]]:
        """Prints node `index` as pairs of a variable and its value. The last is the result.

        Args:
            templates: for each operation of `ARITY`, a format string that takes its operands.
            leaf: prints a node of any other kind.
        """
        for i in self.needed_by(index):
            node = self.nodes[i]
            names = (f"v{operand}" for operand in node.operands)
            yield f"v{i}", templates[node.op].format(*names) if node.op in ARITY else leaf(node)

    def __str__(self) -> str:
        """The operations in order, for messages."""
        return " ".join(node.op for node in self.nodes if node.operands) or "a copy"


@dataclass(frozen=True)
class Function:
    """A fused epilogue: an expression that computes the result from the product's values.

    Attributes:
        pairing: None if each column of the result comes from the same column of the product. A
            gated function takes two of the product's N columns for each column j of its result.
            They are j and N / 2 + j for "halves", and 2 j and 2 j + 1 for "interleaved".
    """

    expression: Expression
    pairing: Literal["halves", "interleaved"] | None = None
