"""A product as one step of a whole layer's plan."""

from dataclasses import dataclass

from jax_fp4_kernels.core.problem import Matmul


@dataclass(frozen=True)
class Role:
    """How a product is joined to the launches around it. The default stands alone.

    Attributes:
        rows: how an expert layer's product finds its rows, of which each token has `choices`.
            "sorted": grouped by expert, with no zeros written beyond the groups.
            "gathered": the same, but row `i` of `a` is token `routes[i]`.
            "repeated": in the order of the tokens, with the experts' ids in `group_sizes`.
            "combined": the same, and a token's results are summed, times the weights in `routes`.
        route_dtype: of those weights.
        permuted_in, permuted_out: whether `a` and `out` are in the "permuted" form.
        follows, followed: whether a launch of the same plan comes before it, and after it.
        transposed: whether `b` is stored as `[k, n]`, with its blocks along N: the backward pass.
    """

    rows: str = "own"
    choices: int = 1
    route_dtype: str = "float32"
    permuted_in: bool = False
    permuted_out: bool = False
    follows: bool = False
    followed: bool = False
    transposed: bool = False

    @property
    def by_id(self) -> bool:
        return self.rows in ("repeated", "combined")


@dataclass(frozen=True)
class LayerMatmul(Matmul):
    role: Role = Role()


def role(p: Matmul) -> Role:
    return p.role if isinstance(p, LayerMatmul) else Role()
