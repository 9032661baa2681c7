"""A whole MLP or expert layer as one plan, made of a family's matmul kernels.

A dense layer is two launches, because the first product's epilogue applies the activation. An
expert layer with few tokens is also two: its GEMVs read the experts' ids, and the second adds up
the experts' results. With more tokens, route.cu or common/dispatch.cu first sorts the tokens'
choices by expert, two grouped products follow, and combine.cu adds up their results.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import LaunchPlan, Pointer, Scratch, Step
from jax_fp4_kernels.core.problem import ITEMSIZE, Matmul, Mlp, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common.activations import PERMUTED_RUN, sorts_choices
from jax_fp4_kernels.cuda.common.variant import Variant, VariantMatmul
from jax_fp4_kernels.cuda.moe import routing

_ROUTING_CLOCKS = 6000  # The predicted time of route.cu and combine.cu together.


@dataclass(frozen=True)
class Config:
    """How a layer's two products are computed and joined.

    Attributes:
        unsorted: whether an expert layer's products read the ids, so that nothing is sorted.
        permuted: whether the first product writes the hidden values permuted along K, as the
            second one's main loop reads them.
        first, second: the name and the configuration of each product's kernel.
    """

    unsorted: bool
    permuted: bool
    first: tuple[str, Any]
    second: tuple[str, Any]


def _products(p: Mlp, unsorted: bool, permuted: bool) -> tuple[VariantMatmul, VariantMatmul]:
    first = Variant(permuted_out=permuted, has_successor=True)
    second = Variant(permuted_a=permuted, has_predecessor=True)
    down = p.down
    if p.routing is not None:
        choices = p.routing.choices
        first = replace(first, routing="repeated" if unsorted else "gathered", top_k=choices)
        if unsorted:
            second = replace(
                second, routing="combined", top_k=choices, router_dtype=p.routing.dtype
            )
        else:
            second = replace(second, routing="sorted", has_successor=True)
            down = replace(down, out_dtype="float32")
    return VariantMatmul(**vars(p.up), variant=first), VariantMatmul(**vars(down), variant=second)


def _buffers(product: Matmul, prefix: str) -> dict[str, Pointer]:
    """Maps the inputs of a product to the layer's buffers."""
    return {buffer.name: Pointer(f"{prefix}_{buffer.name}") for buffer in product.inputs}


class Layer:
    """The functions of a `Kernel` that solves `Mlp` with these matmul kernels."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kernels = {kernel.name: kernel for kernel in kernels}
        self._ranked = functools.lru_cache(256)(self._rank)

    def why_not(self, p: Mlp, target: Target) -> str | None:
        dtype, k, f = p.up.a.dtype, p.up.k, p.down.k
        if "float32" in (dtype, p.down.a.dtype) or k % 8 or f % 8:
            return (
                f"needs 16-bit activations, and K and F that are multiples of 8, got {dtype}, "
                f"K={k}, F={f}"
            )
        if p.routing is not None:
            experts, choices = p.routing.experts, p.routing.choices
            if experts > routing.MOST_EXPERTS or choices > routing.MOST_CHOICES:
                return (
                    f"takes at most {routing.MOST_EXPERTS} experts and {routing.MOST_CHOICES} "
                    f"choices for each token, got {experts} and {choices}"
                )
            if p.tokens * max(choices, p.down.n // 128) >= 2**30:
                return f"cannot index the results of {p.tokens} tokens with 32 bits"
            requests = (q.quantize_a for q in (p.up, p.down) if q.quantize_a)
            if any(request.global_scale not in (None, "tensor") for request in requests):
                return "cannot sort the global scales of the activations by expert"
        if self._ranked(p, target):
            return None
        kernels, products = self._kernels.values(), _products(p, False, False)
        return [reason for q in products for k in kernels if (reason := k.why_not(q, target))][-1]

    def configs(self, p: Mlp, target: Target) -> list[Config]:
        return list(self._ranked(p, target))

    def plan(self, p: Mlp, target: Target, c: Config) -> LaunchPlan:
        scratch = Scratch()
        products = _products(p, c.unsorted, c.permuted)
        rows, f = p.up.m, round_up(p.down.k, PERMUTED_RUN if c.permuted else 1)
        hidden = scratch.take(rows * f * ITEMSIZE[p.up.out_dtype])
        first = _buffers(p.up, "up") | {"out": hidden}
        second = _buffers(p.down, "down") | {"a": hidden, "group_sizes": Pointer("up_group_sizes")}
        after = []
        if c.unsorted:
            first["group_sizes"] = second["group_sizes"] = Pointer("experts")
            second["routes"] = Pointer("weights")
        elif p.routing is not None:
            first["group_sizes"] = second["group_sizes"] = scratch.take(4 * p.routing.experts)
            first["routes"] = scratch.take(4 * rows)
            sorted_rows = first["sorted_rows"] = scratch.take(4 * rows)
            second["out"] = scratch.take(4 * rows * p.down.n)
            after = [routing.combine(p, p.routing, target, second["out"], sorted_rows)]
        steps: list[Step] = []
        for q, (name, config), to in zip(
            products, (c.first, c.second), (first, second), strict=True
        ):
            plan = self._kernels[name].plan(q, target, config)
            steps += plan.moved({**to, "scratch": scratch.take(plan.scratch_bytes)}).steps
        if p.routing is not None and not c.unsorted and not sorts_choices(steps[0]):
            results = first["group_sizes"], first["routes"], first["sorted_rows"]
            steps.insert(0, routing.route(p.tokens, p.routing, target, *results))
        return LaunchPlan((*steps, *after), scratch.nbytes)

    def _rank(self, p: Mlp, target: Target) -> dict[Config, float]:
        """The predicted clocks of each feasible way to join the products, the fastest first."""
        ways = [(False, False)]
        # The thread that stores a hidden value also stores a zero of the padding, so there must be
        # at least as many values as zeros.
        if 2 * p.down.k >= PERMUTED_RUN and p.down.quantize_a is None:
            ways.append((False, True))
        if p.routing is not None:
            ways.append((True, False))
        found = {}
        for unsorted, permuted in ways:
            first, second = (self._best(q, target) for q in _products(p, unsorted, permuted))
            if first and second:
                sorting = _ROUTING_CLOCKS * (p.routing is not None and not unsorted)
                clocks = first[0] + second[0] + sorting
                found[Config(unsorted, permuted, first[1], second[1])] = clocks
        return dict(sorted(found.items(), key=lambda item: item[1]))

    def _best(self, p: VariantMatmul, target: Target) -> tuple[float, tuple[str, Any]] | None:
        """The predicted clocks, name and configuration of the fastest kernel that takes `p`."""
        found = []
        for name, kernel in self._kernels.items():
            if kernel.why_not(p, target) is None and kernel.cost is not None:
                config = kernel.configs(p, target)[0]
                found.append((kernel.cost(p, target, config), (name, config)))
        return min(found, key=lambda entry: entry[0], default=None)
