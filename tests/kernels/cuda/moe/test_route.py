"""The counting sort of an expert layer's choices, on a GPU."""

import types

import numpy as np
import pytest

from jax_fp4_kernels.core.plan import LaunchPlan, Pointer
from jax_fp4_kernels.core.problem import Buffer, Routing
from jax_fp4_kernels.cuda.moe import routing


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tokens, choices, experts",
    [(1, 1, 3), (205, 5, 128), (2048, 8, 128), (11111, 3, 7), (700, 2, routing.MOST_EXPERTS)],
)
def test_it_is_a_stable_sort(tokens, choices, experts, on_gpu):
    ids = np.random.default_rng(0).integers(-1, experts + 1, tokens * choices)
    sizes = {"sizes": experts, "source_rows": ids.size, "sorted_rows": ids.size}
    problem = types.SimpleNamespace(
        inputs=(Buffer("experts", "int32", ids.shape),),
        outputs=tuple(Buffer(name, "int32", (size,)) for name, size in sizes.items()),
    )

    def plan(target):
        given = Routing(experts, choices, "float32")
        return LaunchPlan((routing.route(tokens, given, target, *map(Pointer, sizes)),))

    got = on_gpu(plan, problem, {"experts": ids})
    valid = (ids >= 0) & (ids < experts)
    order = np.argsort(np.where(valid, ids, experts), kind="stable")
    np.testing.assert_array_equal(got["sizes"], np.bincount(ids[valid], minlength=experts))
    np.testing.assert_array_equal(got["source_rows"], order // choices)
    np.testing.assert_array_equal(got["sorted_rows"], np.where(valid, np.argsort(order), -1))
