"""The reference for prologues, parts and epilogue functions, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracle
from jax_fp4._reference.matmul import reference
from jax_fp4_kernels.core.expression import Expression, Function, Input, Node
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Operand

M, K = 5, 32
NORM = Expression(  # x / sum(x * x)
    (Node("input"), Node("mul", (0, 0)), Node("sum", (1,)), Node("div", (0, 2))),
    (Input("matrix", "float32"),),
)
GATE = Expression(  # first * second + residual
    (
        *(Node("product", number=0), Node("product", number=1), Node("mul", (0, 1))),
        *(Node("input"), Node("add", (2, 3))),
    ),
    (Input("matrix", "float32"),),
)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("parts,function", [((3, 6, 2), None), ((4, 4), Function(GATE, "halves"))])
def test_a_prologue_several_weights_and_a_function(parts, function, grouped):
    count, epilogue = 1 + grouped, Epilogue("float32", function=function)
    operands = Operand("bfloat16"), Operand("nvfp4", "plain", grouped, "matrix"), "float32"
    options = {"grouped": grouped, "prologue": NORM, "parts": parts}
    problem = Matmul(count, M, sum(parts), K, *operands, epilogue, **options)
    x, residual = (oracle.random_dense(0, (M, n), np.float32)[0] for n in (K, 4))
    a = (x / (x * x).sum(1, keepdims=True)).astype(jnp.bfloat16).astype(float)
    given = {"prologue0": x, "epilogue0": residual, "group_sizes": np.int32([1, 3])}
    owner = np.eye(3)[[0, 1, 1, 1, 2], :2] if grouped else np.ones((M, 1))  # The last is unused.
    want = []
    for i, (part, n) in enumerate(problem.part_columns.items()):
        w, values = oracle.random_fp4(i, (count, n, K), "nvfp4", "matrix")
        bias = oracle.random_dense(i, (count, n), np.float32)[0]
        given |= {f"b{part}": w.data, f"b{part}_scales": w.scales, f"bias{part}": bias}
        given[f"b{part}_global"] = w.global_scale[:, None]
        want.append(np.einsum("mg,mk,gnk->mn", owner, a, values) + owner @ bias)
    if function is not None:
        want = [want[0] * want[1] + residual]

    got = jax.jit(functools.partial(reference, problem))(
        {b.name: given[b.name] for b in problem.inputs}
    )
    assert list(got) == [b.name for b in problem.outputs]
    for found, expected in zip(got.values(), want, strict=True):
        np.testing.assert_allclose(found[0], expected, atol=1e-5 * np.abs(expected).max())
