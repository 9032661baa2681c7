"""A whole gated layer as one plan, made of a family's matmul kernels.

A dense layer is two launches, because the first product's epilogue applies the activation. An
expert layer with few tokens is also two: its GEMVs read the experts' ids, and the second adds up
the experts' results. With more tokens, route.cu first sorts the tokens' choices by expert, two
grouped products follow, and combine.cu adds up their results.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import LaunchPlan, Pointer, Scratch, Step
from jax_fp4_kernels.core.problem import Epilogue, GatedMlp, Operand, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common.activations import PERMUTED_RUN
from jax_fp4_kernels.cuda.common.variant import Variant, VariantMatmul
from jax_fp4_kernels.cuda.moe import routing

_ROUTING_CLOCKS = 6000  # The predicted time of route.cu and combine.cu together.
_GATED_ITEMSIZE = 2


@dataclass(frozen=True)
class Config:
    """How a layer's two products are computed and joined.

    Attributes:
        unsorted: whether an expert layer's products read the ids, so that nothing is sorted.
        permuted: whether the first product writes the gated values permuted along K, as the
            second one's main loop reads them.
        first, second: the name and the configuration of each product's kernel.
    """

    unsorted: bool
    permuted: bool
    first: tuple[str, Any]
    second: tuple[str, Any]


def _products(p: GatedMlp, unsorted: bool, permuted: bool) -> tuple[VariantMatmul, VariantMatmul]:
    first = Variant(permuted_out=permuted, has_successor=True)
    second = Variant(permuted_a=permuted, has_predecessor=True)
    batch, m, out_dtype = 1, p.m, p.out_dtype
    if p.routing is not None:
        batch, choices = p.routing.experts, p.routing.choices
        m *= choices
        first = replace(first, routing="repeated" if unsorted else "gathered", top_k=choices)
        if unsorted:
            second = replace(
                second, routing="combined", top_k=choices, router_dtype=p.routing.dtype
            )
        else:
            second, out_dtype = replace(second, routing="sorted", has_successor=True), "float32"
    a, grouped = Operand(p.dtype), p.routing is not None
    gated, biased = Epilogue(p.gate_up_bias, p.activation), Epilogue(p.down_bias)
    return (
        VariantMatmul(
            batch, m, 2 * p.f, p.k, a, p.gate_up, p.dtype, gated, None, grouped, variant=first
        ),
        VariantMatmul(
            batch, m, p.d, p.f, a, p.down, out_dtype, biased, None, grouped, variant=second
        ),
    )


def _weights(name: str) -> dict[str, Pointer]:
    """Maps a product's buffers of weights and bias to the layer's buffers called `name`."""
    parts = {"b": name, "b_scales": f"{name}_scales", "b_global": f"{name}_global"}
    return {part: Pointer(given) for part, given in (parts | {"bias": f"{name}_bias"}).items()}


class Layer:
    """The functions of a `Kernel` that solves `GatedMlp` with these matmul kernels."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kernels = {kernel.name: kernel for kernel in kernels}
        self._ranked = functools.lru_cache(256)(self._rank)

    def why_not(self, p: GatedMlp, target: Target) -> str | None:
        if p.dtype == "float32" or p.k % 8 or p.f % 8:
            return (
                f"needs 16-bit activations, and K and F that are multiples of 8, got {p.dtype}, "
                f"K={p.k}, F={p.f}"
            )
        if p.routing is not None:
            experts, choices = p.routing.experts, p.routing.choices
            if experts > routing.MOST_EXPERTS or choices > routing.MOST_CHOICES:
                return (
                    f"takes at most {routing.MOST_EXPERTS} experts and {routing.MOST_CHOICES} "
                    f"choices for each token, got {experts} and {choices}"
                )
            if p.m * max(choices, p.d // 128) >= 2**30:
                return f"cannot index the results of {p.m} tokens with 32 bits"
        if self._ranked(p, target):
            return None
        kernels, products = self._kernels.values(), _products(p, False, False)
        return [reason for q in products for k in kernels if (reason := k.why_not(q, target))][-1]

    def configs(self, p: GatedMlp, target: Target) -> list[Config]:
        return list(self._ranked(p, target))

    def plan(self, p: GatedMlp, target: Target, c: Config) -> LaunchPlan:
        scratch = Scratch()
        products = _products(p, c.unsorted, c.permuted)
        rows = products[0].m
        gated = scratch.take(
            rows * round_up(p.f, PERMUTED_RUN if c.permuted else 1) * _GATED_ITEMSIZE
        )
        first = {**_weights("gate_up"), "a": Pointer("x"), "out": gated}
        second = {**_weights("down"), "a": gated}
        before, after = [], []
        if c.unsorted:
            first["group_sizes"] = second["group_sizes"] = Pointer("experts")
            second["routes"] = Pointer("weights")
        elif p.routing is not None:
            sizes = first["group_sizes"] = second["group_sizes"] = scratch.take(
                4 * p.routing.experts
            )
            first["routes"], sorted_rows = scratch.take(4 * rows), scratch.take(4 * rows)
            second["out"] = scratch.take(4 * rows * p.d)
            before = [routing.route(p.m, p.routing, target, sizes, first["routes"], sorted_rows)]
            after = [routing.combine(p, p.routing, target, second["out"], sorted_rows)]
        steps: list[Step] = []
        for q, (name, config), to in zip(
            products, (c.first, c.second), (first, second), strict=True
        ):
            plan = self._kernels[name].plan(q, target, config)
            steps += plan.moved({**to, "scratch": scratch.take(plan.scratch_bytes)}).steps
        return LaunchPlan((*before, *steps, *after), scratch.nbytes)

    def _rank(self, p: GatedMlp, target: Target) -> dict[Config, float]:
        """The predicted clocks of each feasible way to join the products, the fastest first."""
        ways = [(False, False)]
        # The thread that stores a gated value also stores a zero of the padding, so there must be
        # at least as many values as zeros.
        if 2 * p.f >= PERMUTED_RUN:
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
