"""Checks the macros that each CUDA source lists against its code and against its planner."""

import functools
import re
from pathlib import Path

import pytest

from harness.layers import gated_mlp
from jax_fp4_kernels import cuda, select
from jax_fp4_kernels.core import nvrtc
from jax_fp4_kernels.core.plan import NULL, Binary
from jax_fp4_kernels.core.problem import (
    Dequantize,
    Dgrad,
    Matmul,
    Operand,
    Quantization,
    Quantize,
    Routing,
)
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.cuda.quantize import Swizzle, swizzle_steps

PACKAGE = Path(cuda.__file__).parents[1]
SOURCES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.glob("cuda/**/*.cu"))

MXFP4, NVFP4 = Operand("mxfp4", batched=True), Operand("nvfp4", "plain", True, "matrix")
PROBLEMS = [
    Matmul(1, 64, 512, 512, Operand("float32"), NVFP4, "float32"),
    Matmul(1, 512, 4096, 4096, MXFP4, MXFP4, "bfloat16"),
    gated_mlp(64, 512, 512, MXFP4, Routing(8, 2, "float32")),
    Matmul(1, 64, 512, 512, Operand("float16"), MXFP4, "float32", quantize_a=Quantization("fp8")),
    Dgrad(1, 64, 512, 512, "bfloat16", NVFP4, "bfloat16"),
    Quantize(1, 64, 512, "bfloat16", NVFP4, "nearest"),
    Quantize(1, 64, 512, "bfloat16", MXFP4, "floor", transposed=True),
    Dequantize(1, 64, 512, MXFP4, "bfloat16"),
]  # fmt: skip


@functools.cache
def text_with_headers(path):
    text = (PACKAGE / path).read_text()
    headers = re.findall(r'^#include "(.+)"', text, re.MULTILINE)
    return {text}.union(*map(text_with_headers, headers))


def listed(path):
    """The names in the tables of parameters, whose lines read `//   NAME  What it means.`"""
    text = "\n".join(text_with_headers(path))
    return set(re.findall(r"^//   ([A-Z][A-Z0-9_]+)  +\S", text, re.MULTILINE))


@pytest.fixture(scope="module")
def passed():
    """For each source, the sets of macros that the planners pass to it. Nothing is compiled."""
    found = {}

    def record(library, path, sources, options):
        names = {option[2:].partition("=")[0] for option in options if option.startswith("-D")}
        found.setdefault(path, []).append(names)
        return Binary(b"", "", "none")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvrtc, "cached_binary", lambda key, build: build())
        patch.setattr(nvrtc, "_library", lambda major: None)
        patch.setattr(nvrtc, "_compile", record)
        for target in TARGETS["sm_80"], TARGETS["sm_90"]:
            swizzle_steps(target, 4, Swizzle(NULL, NULL, 1, 128))
            for p in PROBLEMS:
                for kernel, refusal in select.verdicts(p, target):
                    if kernel.family in ("hopper", "ampere", "cuda") and refusal is None:
                        for config in kernel.configs(p, target):
                            kernel.plan(p, target, config)
    return found


@pytest.mark.parametrize("path", SOURCES)
def test_planners_pass_exactly_the_listed_macros(path, passed):
    assert path in passed, "add a problem to PROBLEMS whose plan compiles this source"
    for names in passed[path]:
        assert names == listed(path)


@pytest.mark.parametrize("path", SOURCES)
def test_sources_use_no_unlisted_macros(path):
    """In `#if`, a misspelt or missing macro would silently count as zero."""
    code = re.sub(r'//.*|"(?:\\.|[^"\\])*"', "", "\n".join(text_with_headers(path)))
    used = set(re.findall(r"\b[A-Z][A-Z0-9_]+\b", code))
    defined = set(re.findall(r"^#define (\w+)", code, re.MULTILINE))
    assert used - defined <= listed(path)
