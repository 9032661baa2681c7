"""The facts about a machine that belong at the head of a report."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

from jax_fp4._cli.timing import machine
from jax_fp4_kernels import __version__

_PACKAGES = (
    *("jax", "jaxlib", "triton", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"),
    *("nvidia-cutlass-dsl", "nvidia-cublas", "nvidia-cublas-cu12"),
    *("amd-aiter", "torch", "humming-kernels"),
)


def about() -> dict[str, Any]:
    device, target = jax.local_devices()[0], machine().target
    versions = [f"jax_fp4 {__version__}"]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    found = {"device": _cpu_name() if device.platform == "cpu" else device.device_kind}
    if target is not None:
        found["target"] = f"{target.name}, {target.sm_count} SMs"
        found["runtime"] = " ".join(device.client.platform_version.split())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    found["host"] = f"{platform.platform()}, {cores} cores, Python {platform.python_version()}"
    return found | {"packages": ", ".join(versions)}


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.machine()
