"""Emulates Gluon in Triton's interpreter, which does not support it.

Layouts change no value, so they are dropped. Every MMA is a product, and NumPy stands in for the
assembly and the intrinsics.
"""

from contextlib import contextmanager
from types import SimpleNamespace as Names
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.runtime.interpreter import TensorHandle

import oracle
from jax_fp4_kernels.triton.device import decode, fragments, widen

BF16 = ml_dtypes.bfloat16


def _bytes(words):
    return words[..., None].view(np.uint8)


def _pick_bytes(high, low, selectors):
    eight = np.concatenate([_bytes(low), _bytes(high)], -1)
    return np.take_along_axis(eight, _bytes(selectors), -1)


def _pair(word, byte, factor):
    codes = (word >> 8 * byte)[..., None] >> np.array([0, 4]) & 15
    return (np.where(codes < 8, 1, -1) * oracle.GRID[codes % 8] * factor[..., None]).astype(BF16)


_INSTRUCTIONS = {
    "llvm.amdgcn.perm": _pick_bytes,
    # It gives no NaN for the scale 255: the kernel must not depend on that.
    "gfx950_mxfp4_pair": lambda word, byte, s: _pair(word, byte, 2.0 ** ((s >> 23 & 255) - 127)),
    "gfx950_nvfp4_pair": lambda word, byte, s: _pair(word, byte, oracle.scale_values(s, "nvfp4")),
    "cvt.rn.bf16x2.e2m1x2": lambda byte, factors: (
        _pair(byte, 0, np.ones(byte.shape)) * _bytes(factors).view(BF16)
    ),
    "v_mov_b32": _bytes,
    "fma.rn.bf16x2": lambda x, y: _bytes(x).view(BF16) * _bytes(y).view(BF16)[..., 1:],
    "0x01FC01FC, 0xE4": lambda x, y: _bytes(x & 0x01FC01FC | y & ~0x01FC01FC),
}


def execute(text, arguments):
    (instruction,) = (f for name, f in _INSTRUCTIONS.items() if name in text)
    words = (np.array(x) for x in np.broadcast_arrays(*(x.handle.data for x in arguments)))
    result = np.ascontiguousarray(instruction(*words)).view(np.int32)[..., 0]
    return tl.tensor(TensorHandle(result, tl.int32), arguments[0].type)


def _dot(w, x, sums):
    return tl.dot(w, x, sums)


class _Language:
    amd = Names(
        cdna3=Names(mfma=_dot, buffer_load=lambda base, at, live: tl.load(base + at, live, 0)),
        rdna3=Names(wmma=_dot),
        rdna4=Names(wmma=_dot),
        hint=Names(sched_barrier=lambda: None),
        AMDMFMALayout=gl.amd.AMDMFMALayout,
        AMDWMMALayout=gl.amd.AMDWMMALayout,
    )
    nvidia = Names(ampere=Names(mma_v2=_dot))

    def __init__(self, warps):
        self.num_warps = lambda: warps
        self.dot_fma = _dot
        self.barrier = lambda: None
        self.arange = lambda start, end, _: tl.arange(start, end)
        self.zeros = lambda shape, dtype, _: tl.zeros(shape, dtype)
        self.full_like = lambda x, value: tl.full(x.shape, value, x.dtype)
        self.convert_layout = lambda x, _, assert_trivial=False: x
        self.allocate_shared_memory = lambda *given: Names(load=lambda _: given[-1])
        self.inline_asm_elementwise = lambda text, _, arguments, *rest: execute(text, arguments)

    def __getattr__(self, name):
        return getattr(gl if name.endswith("Layout") else tl, name)


@contextmanager
def interpretable(warps):
    language = _Language(warps)
    with (
        mock.patch.object(decode, "gl", language),
        mock.patch.object(fragments, "gl", language),
        mock.patch.multiple(widen, gl=language, call_llvm=execute),
        mock.patch.object(tl.block_type, "layout", None, create=True),
    ):
        yield
