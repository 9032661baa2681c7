import importlib.util
import os
import tempfile
import warnings

import pytest

if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = (
        os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
    ).strip()
# LLVM's optimiser takes a third of the suite's time. It stays on under Bazel and with a GPU.
if "TEST_SRCDIR" not in os.environ and importlib.util.find_spec("jax_plugins") is None:
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        + os.environ["XLA_FLAGS"]
    )
# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

pytest.register_assert_rewrite("oracle")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-gpu", action="store_true", help="run `gpu` tests of CUDA C++ kernels on the CPU"
    )


def pytest_configure(config):
    # Many tests need eight devices or exact float32 products, so they use the CPU on any machine.
    if config.option.markexpr != "gpu" and "JAX_PLATFORMS" not in os.environ:
        import jax

        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")  # Another conftest may have imported JAX already.
    if "JAX_FP4_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="jax_fp4_cache_")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_FP4_CACHE_DIR"] = cache.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("emulate_gpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("needs a GPU and `-m gpu`")


@pytest.fixture(autouse=True)
def emulated_gpu(request):
    if request.config.getoption("emulate_gpu") and request.node.get_closest_marker("gpu"):
        from harness import emulator

        with emulator.as_gpu("sm_90", sm_count=132):
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def fallbacks_are_errors():
    from jax_fp4._backend.fallback import FallbackWarning

    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield
