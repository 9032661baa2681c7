"""The variants of `Matmul` that arise only inside a plan: a layer's products, and the dgrad."""

from dataclasses import dataclass

from jax_fp4_kernels.core.problem import Matmul


@dataclass(frozen=True)
class Variant:
    """How a product differs from a `Matmul` that stands alone, which the defaults describe.

    Attributes:
        routing: how a product of an expert layer finds its rows. Each token has `top_k` of them.

            - "unrouted": the product is not part of an expert layer.
            - "sorted": rows are sorted by expert. No zeros are written beyond the groups.
            - "gathered": like "sorted", but row `i` reads row `routes[i]` of `a`. A launch that
              copies the tokens uses the inverse, `sorted_rows`, which has the row of each choice.
            - "repeated": rows are in the order of the tokens, so row `i` reads row `i // top_k` of
              `a`. The buffer `group_sizes` holds each row's expert.
            - "combined": rows are in the order of the tokens, and `group_sizes` holds their
              experts. A token's rows are multiplied by the weights in `routes` and added up.
        top_k: the experts that each token chooses.
        router_dtype: the type of the weights in `routes`.
        permuted_a: whether `a` arrives in the "permuted" form of activations.py.
        permuted_out: whether the result is written in that form.
        has_predecessor: whether an earlier product of the same plan runs before this one.
        has_successor: whether another launch of the same plan runs after this one.
        b_transposed: whether `b` is stored as `[K, N]`, with its scale blocks along N. That is the
            backward pass.
    """

    routing: str = "unrouted"
    top_k: int = 1
    router_dtype: str = "float32"
    permuted_a: bool = False
    permuted_out: bool = False
    has_predecessor: bool = False
    has_successor: bool = False
    b_transposed: bool = False

    @property
    def reads_expert_ids(self) -> bool:
        """Whether each row names its expert, so that the rows need no sorting."""
        return self.routing in ("repeated", "combined")

    @property
    def summed_experts(self) -> int:
        """How many rows of the product are added up into one row of the result."""
        return self.top_k if self.routing == "combined" else 1


@dataclass(frozen=True)
class VariantMatmul(Matmul):
    variant: Variant = Variant()


def variant(p: Matmul) -> Variant:
    return p.variant if isinstance(p, VariantMatmul) else Variant()
