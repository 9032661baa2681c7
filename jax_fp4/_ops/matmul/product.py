"""The description of a product, from the public functions down to a kernel's `Matmul`.

A product is an einsum, in which each axis has a label. `contraction` merges the contracted axes
into one, K, and moves it last. From then on the labels leave K out, and signatures call it "k".
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_fp4._ops.matmul.extras import NO_EXTRAS, Extras, Names
from jax_fp4_kernels.core.problem import Quantization

# The labels of a grouped product, in which each row is multiplied by one of the experts.
ROW, EXPERT = "m", "expert"


class Inputs(NamedTuple):
    """The arrays that a primitive takes. FP4 operands have `axis=-1`.

    Attributes:
        a_global: the global scale for quantising `a`, if given. Its shape is a prefix of `a`'s.
    """

    a: Any
    b: Any
    a_global: Any = None
    extras: Extras = NO_EXTRAS
    group_sizes: Any = None


@dataclass(frozen=True)
class Axes:
    """The labels of the operands and the result.

    Attributes:
        groups: the labels of the group sizes before the axis of experts. Only `vmap` adds any.
    """

    a: Names
    b: Names
    out: Names
    groups: Names = ()

    @property
    def grouped(self) -> bool:
        return EXPERT in self.a + self.b + self.out

    def swapped(self) -> "Axes":
        return dataclasses.replace(self, a=self.b, b=self.a)

    def sizes(self, a: Any, b: Any) -> dict[str, int]:
        """The size of each label. An operand may have one more axis, K."""
        return dict(zip(self.b, b.shape, strict=False)) | dict(zip(self.a, a.shape, strict=False))

    def unused_label(self) -> str:
        return f"mapped{len({*self.a, *self.b, *self.out})}"


@dataclass(frozen=True)
class Product:
    """The static part of a product.

    Attributes:
        exact: whether float32 operands keep all their bits on a GPU, and not only TF32's.
        quantize: how the kernel quantises `a`.
        round_b_to_fp8: whether the kernel may round the FP4 `b` to FP8's precision.
        tangent_dtype: the dtype of tangents and cotangents, if it is not `out_dtype`.
        k_axes: the manual mesh axes that shard K. A row's global scale is taken across them.
    """

    axes: Axes
    out_dtype: str
    kernel: str | None = None
    exact: bool = False
    quantize: Quantization | None = None
    round_b_to_fp8: bool = False
    tangent_dtype: str | None = None
    k_axes: Names = ()

    def linear(self) -> "Product":
        """The product that a tangent goes through, which has no quantiser.

        A kernel that the caller forced may not support it, so only "reference" stays forced.
        """
        kernel = self.kernel if self.kernel == "reference" else None
        return Product(self.axes, self.tangent_dtype or self.out_dtype, kernel, self.exact)


def arrange(x: jax.Array, have: Names, want: Names, sizes: dict[str, int]) -> jax.Array:
    """Transposes and broadcasts the leading axes of `x` from the labels `have` to `want`."""
    if have == want:
        return x
    kept = [label for label in want if label in have]
    x = x.transpose(*map(have.index, kept), *range(len(have), x.ndim))
    shape = (*(sizes[label] for label in want), *x.shape[len(have) :])
    return lax.broadcast_in_dim(x, shape, (*map(want.index, kept), *range(len(want), len(shape))))
