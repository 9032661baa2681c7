"""Registers the handlers of the extension module with XLA. Importing this loads no driver."""

import re
from types import ModuleType

import jax
import jaxlib.version

CPU_MATMUL = "jax_fp4_cpu_matmul"
CPU_DGRAD = "jax_fp4_cpu_dgrad"
CPU_QUANTIZE = "jax_fp4_cpu_quantize"
CPU_DEQUANTIZE = "jax_fp4_cpu_dequantize"
GPU_LAUNCH = "jax_fp4_launch"
CUSTOM_CALLS = (CPU_MATMUL, CPU_DGRAD, CPU_QUANTIZE, CPU_DEQUANTIZE, GPU_LAUNCH)

_OLDEST = (0, 10, 2)
_FIRST_UNSUPPORTED = (0, 13)


def check_version(package: str, version: str) -> None:
    """Raises ImportError for a jax or jaxlib outside the range that this release supports."""
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:3])) < _FIRST_UNSUPPORTED:
        oldest, limit = (".".join(map(str, end)) for end in (_OLDEST, _FIRST_UNSUPPORTED))
        raise ImportError(
            f"jax_fp4 needs {package} {oldest} or later, before {limit}; found {version}. "
            f"Run: pip install 'jax>={oldest},<{limit}', or upgrade jax_fp4."
        )


def _import_module() -> ModuleType:
    # Check first, since a handler too new for its jaxlib stops the CPU backend from starting.
    check_version("jax", jax.__version__)
    check_version("jaxlib", jaxlib.version.__version__)
    try:
        import _jax_fp4_ffi
    except ImportError as error:
        raise ImportError(
            "jax_fp4's extension module is not built for this Python. Install the package, "
            "for example with `pip install .` in its source folder."
        ) from error
    return _jax_fp4_ffi


def _register_handlers() -> None:
    # JAX defers each registration until its platform starts, and then registers the types first.
    jax.ffi.register_ffi_target(CPU_MATMUL, module.cpu_matmul(), platform="cpu")
    jax.ffi.register_ffi_target(CPU_DGRAD, module.cpu_dgrad(), platform="cpu")
    jax.ffi.register_ffi_target(CPU_QUANTIZE, module.cpu_quantize(), platform="cpu")
    jax.ffi.register_ffi_target(CPU_DEQUANTIZE, module.cpu_dequantize(), platform="cpu")
    for platform in ("cuda", "rocm"):
        state, stages = module.launcher(platform)
        jax.ffi.register_ffi_type(f"{GPU_LAUNCH}_{platform}", state, platform=platform.upper())
        jax.ffi.register_ffi_target(GPU_LAUNCH, stages, platform=platform.upper())


module = _import_module()
_register_handlers()
