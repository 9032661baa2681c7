"""Fast, exact MXFP4 and NVFP4 matmul for JAX.

`jax_fp4.nnx` needs Flax and `jax_fp4.torch` needs PyTorch, so each is imported at first use.
"""

# This comes first: it refuses an unsupported JAX, on which later imports could fail obscurely.
from jax_fp4._backend import native as _native  # noqa: F401

# isort: split
import importlib as _importlib
from types import ModuleType as _ModuleType

from jax_fp4 import (
    _methods,  # noqa: F401
    layouts,
    lora,
)
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.joining import concatenate, pad, stack
from jax_fp4._arrays.shardings import shardings
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._backend.fallback import FallbackWarning
from jax_fp4._checkpoints.load import load
from jax_fp4._checkpoints.save import save
from jax_fp4._checkpoints.save_compressed import save_compressed_tensors
from jax_fp4._fusion.report import explain_fusion
from jax_fp4._models.assign import assign
from jax_fp4._models.calibration import calibrate
from jax_fp4._models.intercept.api import intercept
from jax_fp4._models.prepare import prepare
from jax_fp4._models.quantize_for import quantize_for
from jax_fp4._models.restore import restore_old
from jax_fp4._models.tree import combine, partition, quantize_tree
from jax_fp4._models.weights import summary
from jax_fp4._ops.matmul.dense import matmul
from jax_fp4._ops.matmul.einsum import dot_general, einsum
from jax_fp4._ops.matmul.explain import Plan, explain
from jax_fp4._ops.matmul.grouped import grouped_matmul
from jax_fp4._ops.matmul.layers import mlp, moe
from jax_fp4._ops.quantize.quantize import Quantizer, quantize
from jax_fp4_kernels import __version__ as __version__

__all__ = [
    "FP4Array",
    "FallbackWarning",
    "Plan",
    "Quantizer",
    "Transformed",
    "assign",
    "calibrate",
    "combine",
    "concatenate",
    "dot_general",
    "einsum",
    "explain",
    "explain_fusion",
    "grouped_matmul",
    "intercept",
    "layouts",
    "load",
    "lora",
    "matmul",
    "mlp",
    "moe",
    "pad",
    "partition",
    "prepare",
    "quantize",
    "quantize_for",
    "quantize_tree",
    "restore_old",
    "save",
    "save_compressed_tensors",
    "shardings",
    "stack",
    "summary",
]


def __getattr__(name: str) -> _ModuleType:
    if name in ("nnx", "torch"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
