"""Compiles a CUDA kernel with the target's features, which instructions.cuh lists as macros."""

from collections.abc import Mapping

from jax_fp4_kernels.core.nvrtc import compile_cuda
from jax_fp4_kernels.core.plan import Binary
from jax_fp4_kernels.core.target import Feature, Target

_FEATURES = Feature.PDL, Feature.MUL_BF16, Feature.CVT_E4M3, Feature.CVT_E2M1


def compile_kernel(
    path: str,
    target: Target,
    macros: Mapping[str, object],
    generated: Mapping[str, str] | None = None,
) -> Binary:
    features = {f"HAS_{feature.name}": target.has(feature) for feature in _FEATURES}
    return compile_cuda(path, target, {**features, **macros}, generated)
