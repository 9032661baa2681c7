"""A whole gated layer as one plan, made of a family's matmul kernels.

A dense layer is two launches, as the first product's epilogue applies the activation. So is an
expert layer with few tokens, whose GEMVs read the ids and add up the experts themselves. With more
tokens, route.cu sorts the choices first and combine.cu adds the results up last.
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
from jax_fp4_kernels.cuda.common.role import LayerMatmul, Role
from jax_fp4_kernels.cuda.moe import routing

_ROUTING_CLOCKS = 6000  # for both of its launches
_DENSE_BYTES = 2


@dataclass(frozen=True)
class Config:
    """The kernel and configuration of each product.

    Attributes:
        by_id: whether an expert layer goes without sorting.
        permuted: whether the first product permutes the gated values for the second.
    """

    by_id: bool
    permuted: bool
    first: tuple[str, Any]
    second: tuple[str, Any]


def _products(p: GatedMlp, by_id: bool, permuted: bool) -> tuple[LayerMatmul, LayerMatmul]:
    first = Role(permuted_out=permuted, followed=True)
    second = Role(permuted_in=permuted, follows=True)
    batch, m, out_dtype = 1, p.m, p.out_dtype
    if p.routing is not None:
        batch, choices = p.routing.experts, p.routing.choices
        m *= choices
        first = replace(first, rows="repeated" if by_id else "gathered", choices=choices)
        if by_id:
            second = replace(second, rows="combined", choices=choices, route_dtype=p.routing.dtype)
        else:
            second, out_dtype = replace(second, rows="sorted", followed=True), "float32"
    a, grouped = Operand(p.dtype), p.routing is not None
    gated, biased = Epilogue(p.gate_up_bias, p.activation), Epilogue(p.down_bias)
    return (
        LayerMatmul(batch, m, 2 * p.f, p.k, a, p.gate_up, p.dtype, gated, None, grouped, first),
        LayerMatmul(batch, m, p.d, p.f, a, p.down, out_dtype, biased, None, grouped, second),
    )


def _weights(name: str) -> dict[str, Pointer]:
    parts = {"b": name, "b_scales": f"{name}_scales", "b_global": f"{name}_global"}
    return {part: Pointer(given) for part, given in (parts | {"bias": f"{name}_bias"}).items()}


class Layer:
    """The functions of a `Kernel` that solves `GatedMlp` with these matmul kernels."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kernels = {kernel.name: kernel for kernel in kernels}
        self._ranked = functools.lru_cache(256)(self._rank)

    def why_not(self, p: GatedMlp, target: Target) -> str | None:
        if p.dtype == "float32" or p.k % 8 or p.f % 8:
            return f"needs 16-bit rows of a multiple of 8 elements, got {p.dtype}, K={p.k}, F={p.f}"
        if p.routing is not None:
            experts, choices = p.routing.experts, p.routing.choices
            if experts > routing.MOST_EXPERTS or choices > routing.MOST_CHOICES:
                return f"takes up to {routing.MOST_EXPERTS} experts, {routing.MOST_CHOICES} a token"
            if p.m * max(choices, p.d // 128) >= 2**30:
                return f"cannot count the rows of {p.m} tokens"
        if self._ranked(p, target):
            return None
        kernels, products = self._kernels.values(), _products(p, False, False)
        return [reason for q in products for k in kernels if (reason := k.why_not(q, target))][-1]

    def configs(self, p: GatedMlp, target: Target) -> list[Config]:
        return list(self._ranked(p, target))

    def plan(self, p: GatedMlp, target: Target, c: Config) -> LaunchPlan:
        scratch = Scratch()
        products = _products(p, c.by_id, c.permuted)
        rows = products[0].m
        gated = scratch.take(rows * round_up(p.f, PERMUTED_RUN if c.permuted else 1) * _DENSE_BYTES)
        first = {**_weights("gate_up"), "a": Pointer("x"), "out": gated}
        second = {**_weights("down"), "a": gated}
        before, after = [], []
        if c.by_id:
            first["group_sizes"] = second["group_sizes"] = Pointer("experts")
            second["routes"] = Pointer("weights")
        elif p.routing is not None:
            sizes = first["group_sizes"] = second["group_sizes"] = scratch.take(
                4 * p.routing.experts
            )
            first["routes"], places = scratch.take(4 * rows), scratch.take(4 * rows)
            second["out"] = scratch.take(4 * rows * p.d)
            before = [routing.route(p.m, p.routing, target, sizes, first["routes"], places)]
            after = [routing.combine(p, p.routing, target, second["out"], places)]
        steps: list[Step] = []
        for q, (name, config), to in zip(
            products, (c.first, c.second), (first, second), strict=True
        ):
            plan = self._kernels[name].plan(q, target, config)
            steps += plan.moved({**to, "scratch": scratch.take(plan.scratch_bytes)}).steps
        return LaunchPlan((*before, *steps, *after), scratch.nbytes)

    def _rank(self, p: GatedMlp, target: Target) -> dict[Config, float]:
        """Each way to join the products that some kernels take, the fastest first."""
        ways = [(False, False)]
        if 2 * p.f >= PERMUTED_RUN:  # Each zero of padding is written beside a gated value.
            ways.append((False, True))
        if p.routing is not None:
            ways.append((True, False))
        found = {}
        for by_id, permuted in ways:
            first, second = (self._best(q, target) for q in _products(p, by_id, permuted))
            if first and second:
                sorting = _ROUTING_CLOCKS * (p.routing is not None and not by_id)
                clocks = first[0] + second[0] + sorting
                found[Config(by_id, permuted, first[1], second[1])] = clocks
        return dict(sorted(found.items(), key=lambda item: item[1]))

    def _best(self, p: LayerMatmul, target: Target) -> tuple[float, tuple[str, Any]] | None:
        found = []
        for name, kernel in self._kernels.items():
            if kernel.why_not(p, target) is None and kernel.cost is not None:
                config = kernel.configs(p, target)[0]
                found.append((kernel.cost(p, target, config), (name, config)))
        return min(found, key=lambda entry: entry[0], default=None)
