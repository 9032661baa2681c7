"""How a product is described from the public functions down to a kernel's `Matmul`.

A product is an einsum: each axis has a label. Once `contraction` has merged the contracted axes
and moved them last, that axis is left out of the labels, and signatures call it "k".
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_fp4_kernels.core.problem import Quantization

Names = tuple[str, ...]

# The labels of a grouped product, in which each row is multiplied by one of the experts.
ROW, EXPERT = "m", "expert"


class Inputs(NamedTuple):
    """The arrays that a primitive takes. FP4 ones have `axis=-1`.

    Attributes:
        a_global: a global scale given for quantising `a`, whose shape is a prefix of `a`'s.
    """

    a: Any
    b: Any
    a_global: Any = None
    bias: Any = None
    group_sizes: Any = None


@dataclass(frozen=True)
class Axes:
    """The labels of the operands, the result and the bias.

    Attributes:
        groups: those of the group sizes, before the axis of experts. Only `vmap` adds any.
    """

    a: Names
    b: Names
    out: Names
    bias: Names = ()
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
        exact: whether float32 operands keep all their bits on a GPU, and not just TF32's.
        quantize: how the kernel quantises `a`.
        activation: gates the result's last axis, which halves it. It has no derivative.
        tangent_dtype: what tangents and cotangents are rounded to, if not `out_dtype`.
        k_axes: the manual mesh axes that K is cut along, which a row's global scale spans.
    """

    axes: Axes
    out_dtype: str
    kernel: str | None = None
    exact: bool = False
    quantize: Quantization | None = None
    activation: str | None = None
    tangent_dtype: str | None = None
    k_axes: Names = ()

    def linear(self) -> "Product":
        """The product that a tangent goes through: no quantiser and no bias.

        So a kernel that was forced may not take it, and only "reference" stays forced.
        """
        kernel = self.kernel if self.kernel == "reference" else None
        axes = dataclasses.replace(self.axes, bias=())
        return Product(axes, self.tangent_dtype or self.out_dtype, kernel, self.exact)


def arrange(x: jax.Array, have: Names, want: Names, sizes: dict[str, int]) -> jax.Array:
    """Transposes and broadcasts the leading axes of `x` from the labels `have` to `want`."""
    if have == want:
        return x
    kept = [label for label in want if label in have]
    x = x.transpose(*map(have.index, kept), *range(len(have), x.ndim))
    shape = (*(sizes[label] for label in want), *x.shape[len(have) :])
    return lax.broadcast_in_dim(x, shape, (*map(want.index, kept), *range(len(want), len(shape))))
