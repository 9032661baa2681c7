"""Prints a problem's fused steps as CUDA C++. generated.cuh explains each name that is defined."""

from collections.abc import Iterable, Sequence

from jax_fp4_kernels.core.expression import Expression, Input, Node

PATH = "cuda/common/generated.cuh"

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_TEMPLATES = {
    **{op: f"{op}f({{}})" for op in ("expm1", "log", "log1p", "sqrt", "rsqrt", "tanh")},
    **{op: f"{op}f({{}})" for op in ("exp", "erf", "erfc")},
    **{op: f"{{}} {symbol} {{}}" for op, symbol in _COMPARISONS.items()},
    "neg": "-{}",
    "abs": "fabsf({})",
    "logistic": "logistic({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "divide({}, {})",
    "max": "maximum({}, {})",
    "min": "minimum({}, {})",
    "select_n": "{0} != 0.f ? {2} : {1}",
}


def header(
    *,
    arrays: int = 1,
    parts: Sequence[int] = (),
    epilogue: Expression | None = None,
    prologue: Expression | None = None,
    row_factor: int | None = None,
) -> dict[str, str]:
    """The replacement for generated.cuh, by its path.

    Args:
        arrays: the number of arrays of weights.
        parts: the columns of each result, if there are several.
        row_factor: the node of `prologue` that the kernel applies after its sums over K.
    """
    epilogue = epilogue or Expression((Node("product"),))
    prologue = prologue or Expression((Node("input"),))
    terms = (prologue.nodes[i].operands[0] for i in prologue.sums)
    saved, saved_dtypes = zip(*prologue.saved, strict=True) if prologue.saved else ((), ())
    factor = "{ return 1.f; }" if row_factor is None else _block(prologue, row_factor)
    with_sums = "const float* input, const float* sums"
    text = f"""\
#pragma once
#include "cuda/common/expression.cuh"
#define EACH_FURTHER_ARRAY(X) {_each(range(1, arrays))}
#define EACH_FURTHER_RESULT(X) {_each(range(1, len(parts)))}
#define EACH_EPILOGUE_INPUT(X) {_each(range(len(epilogue.inputs)))}
#define EACH_PROLOGUE_INPUT(X) {_each(range(len(prologue.inputs)))}
__device__ constexpr int part_columns(int i) {_table(list(map(str, parts)))}
__device__ constexpr Input epilogue_input(int i) {_table(list(map(_input, epilogue.inputs)))}
__device__ constexpr Input prologue_input(int i) {_table(list(map(_input, prologue.inputs)))}
__device__ inline float epilogue(const float* product, const float* input)
{_block(epilogue, epilogue.result)}
constexpr int kSums = {len(prologue.sums)};
__device__ inline float summand(int i, {with_sums}) {_cases(prologue, terms)}
#define EACH_SAVED_VALUE(X) {_each(range(len(saved)))}
__device__ constexpr Dtype saved_dtype(int i) {_table(saved_dtypes)}
__device__ inline float saved_value(int i, {with_sums}) {_cases(prologue, saved)}
__device__ inline float prologue({with_sums}) {_block(prologue, prologue.result)}
__device__ inline float row_factor({with_sums}) {factor}
"""
    return {PATH: text}


def _each(numbers: range) -> str:
    return " ".join(f"X({i})" for i in numbers)


def _table(entries: Sequence[str]) -> str:
    """The body of a function that returns entry `i`."""
    cases = "".join(f"if (i == {i}) return {entry}; " for i, entry in enumerate(entries))
    return f"{{ {cases}return {{}}; }}"


def _cases(expression: Expression, indices: Iterable[int]) -> str:
    """The body of a function that returns the `i`th of these nodes."""
    cases = "".join(f"if (i == {i}) {_block(expression, at)}\n" for i, at in enumerate(indices))
    return f"{{\n{cases}return 0.f;\n}}"


def _input(x: Input) -> str:
    side = -1 if x.side is None else x.side
    return f"{{{x.dtype}, {x.varies_by_row:d}, {x.varies_by_column:d}, {side}}}"


def _block(expression: Expression, index: int) -> str:
    """A compound statement that returns node `index`."""

    def leaf(node: Node) -> str:
        if node.op == "constant":
            return f"__uint_as_float({node.number:#x}u)"
        if node.op == "sum":
            return f"sums[{expression.sums.index(expression.nodes.index(node))}]"
        return f"{node.op}[{node.number}]"

    statements = expression.statements(index, _TEMPLATES, leaf)
    body = "".join(f"  const float {name} = {value};\n" for name, value in statements)
    return f"{{\n{body}  return v{index};\n}}"
