"""Importing, JAX's version, and finding the GPU to lower for."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from jax_fp4._backend import devices, native
from jax_fp4_kernels.core.target import TARGETS


@pytest.mark.parametrize("version", ["0.10.2", "0.11.0rc1", "0.12.9.dev20260101+abc"])
def test_supported_versions(version):
    assert native.check_version("jax", version) is None


@pytest.mark.parametrize("version", ["0.9.20", "0.10.1", "0.13.0", "0.13.0.dev1", "1.0.0"])
def test_other_versions_are_refused(version):
    with pytest.raises(ImportError, match=f"found {version}. Run: pip install 'jax>=0.10.2,<0.13'"):
        native.check_version("jax", version)


FIRST = """
import sys
import jax_fp4
from jax_fp4._backend import native
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
mapped = open("/proc/self/maps").read()
assert not any(name in mapped for name in ("libcuda.", "libamdhip64", "libcublas", "libtorch"))
assert not {"torch", "triton", "cutlass", "flax", "huggingface_hub"} & set(sys.modules)
"""
LAST = "import jax; jax.devices(); import jax_fp4"
PRODUCT = """
import jax.numpy as jnp
w = jax_fp4.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
assert jax_fp4.matmul(jnp.ones((2, 64)), w, kernel="cpu")[0, 0] == 64
"""


@pytest.mark.parametrize("start", [FIRST, LAST], ids=["before", "after"])
def test_importing_before_or_after_the_backends_start(start):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", start + PRODUCT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def attach(monkeypatch, platform=None, **attributes):
    def local_devices(backend):
        if backend != platform:
            raise RuntimeError(f"Unknown backend {backend}")
        return [SimpleNamespace(**attributes)]

    monkeypatch.setattr(jax, "local_devices", local_devices)


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("cuda", "9.0", TARGETS["sm_90"]),
        ("cuda", "12.0", TARGETS["sm_120"]),
        ("cuda", "7.0", replace(TARGETS["sm_75"], name="sm_70", shared_bytes=48 * 1024)),
        ("cuda", "13.0", replace(TARGETS["sm_80"], name="sm_130", shared_bytes=48 * 1024)),
        ("rocm", "gfx950:sramecc+:xnack-", TARGETS["gfx950"]),
    ],
)
def test_an_attached_gpu_comes_first(monkeypatch, platform, capability, expected):
    monkeypatch.setenv("JAX_FP4_TARGET", "sm_80")
    attach(monkeypatch, platform, compute_capability=capability, core_count=114, device_kind="X")
    assert devices.target_for(platform) == replace(expected, device="X", sm_count=114)


def test_the_environment_names_a_gpu_for_its_own_platform(monkeypatch):
    attach(monkeypatch)
    monkeypatch.delenv("JAX_FP4_TARGET", raising=False)
    assert devices.target_for("cuda") is None
    monkeypatch.setenv("JAX_FP4_TARGET", "gfx942")
    assert (devices.target_for("cuda"), devices.target_for("rocm")) == (None, TARGETS["gfx942"])
    monkeypatch.setenv("JAX_FP4_TARGET", "h100")
    with pytest.raises(ValueError, match=r"JAX_FP4_TARGET must be one of sm_75, .* got 'h100'"):
        devices.target_for("cuda")
