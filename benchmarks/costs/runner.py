"""Runs and times launch plans through CUDA's driver, a few hundred a second.

Through `jax.jit` each would take a compilation. As there, the calls are one after another in a CUDA
graph, and each has weights of its own that are not in L2. Needs torch and an NVIDIA GPU.
"""

import ctypes
import functools
import time
from collections.abc import Mapping
from typing import Any

import torch
from cuda.bindings import driver as cu

from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer, Scalar, TensorMap

_RECORD_IN_GRAPH = 1  # CU_EVENT_RECORD_EXTERNAL
_CALLS = 12
_ENOUGH_US = 300  # of one replay


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__}: {status}")
    return results[0] if results else None


@functools.cache
def _function(image: bytes, symbol: str, shared_bytes: int) -> Any:
    function = _call(cu.cuModuleGetFunction, _call(cu.cuModuleLoadData, image), symbol.encode())
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call(cu.cuFuncSetAttribute, function, limit, shared_bytes)
    return function


def _descriptor(tensor: TensorMap, address: int) -> bytes:
    sizes = (0, 32, 64, 128), (0, 64, 128, 256)
    encoded = _call(
        cu.cuTensorMapEncodeTiled,
        cu.CUtensorMapDataType((1, 2, 4).index(tensor.itemsize)),
        len(tensor.shape),
        address,
        [cu.cuuint64_t(n) for n in tensor.shape],
        [cu.cuuint64_t(n) for n in tensor.strides],
        [cu.cuuint32_t(n) for n in tensor.box],
        [cu.cuuint32_t(1) for _ in tensor.box],
        cu.CUtensorMapInterleave(0),
        cu.CUtensorMapSwizzle(sizes[0].index(tensor.swizzle)),
        cu.CUtensorMapL2promotion(sizes[1].index(tensor.l2_promotion)),
        cu.CUtensorMapFloatOOBfill(0),
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def _launch(step: Launch, at: Mapping[str, int], stream: int, is_first: bool) -> None:
    def address(pointer: Pointer) -> int:
        return at[pointer.buffer] + pointer.offset if pointer.buffer else 0

    values = [
        a.value
        if isinstance(a, Scalar)
        else address(a).to_bytes(8, "little")
        if isinstance(a, Pointer)
        else _descriptor(a, address(a.base))
        for a in step.arguments
    ]
    overlap, cluster = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = int(step.dependent and not is_first)
    cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = cluster.value.clusterDim
    size.x, size.y, size.z = step.cluster
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = step.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = step.threads, 1, 1
    config.sharedMemBytes, config.hStream = step.shared_bytes, cu.CUstream(stream)
    config.attrs = [overlap, cluster] if step.cluster != (1, 1, 1) else [overlap]
    config.numAttrs = len(config.attrs)
    function = _function(step.binary.image, step.symbol, step.shared_bytes)
    pointers = (ctypes.c_char_p * len(values))(*values)
    _call(cu.cuLaunchKernelEx, config, function, ctypes.addressof(pointers), 0)


class Runner:
    """Times plans on one problem's buffers, of which those named in `cold` are copied."""

    def __init__(self, buffers: Mapping[str, torch.Tensor], cold: tuple[str, ...]) -> None:
        self.copies = [
            {name: x.clone() if name in cold else x for name, x in buffers.items()}
            for _ in range(_CALLS)
        ]

    def microseconds(self, plan: LaunchPlan, expected_us: float) -> float:
        calls = max(3, min(_CALLS - 1, int(_ENOUGH_US / expected_us)))
        scratch = torch.empty(plan.scratch_bytes + 1, dtype=torch.uint8, device="cuda")
        stream, start, end, evicting = _fixtures()
        for step in plan.steps:
            _function(step.binary.image, step.symbol, step.shared_bytes)
        torch.cuda.synchronize()
        handle, in_graph = stream.cuda_stream, _RECORD_IN_GRAPH
        _call(cu.cuStreamBeginCapture, handle, cu.CUstreamCaptureMode(2))
        for call, copy in enumerate(self.copies[: calls + 1]):
            if call == 1:  # The first call brings the code and the activations into L2.
                _call(cu.cuEventRecordWithFlags, start, handle, in_graph)
            at = {name: x.data_ptr() for name, x in (copy | {"scratch": scratch}).items()}
            for i, step in enumerate(plan.steps):
                _launch(step, at, handle, i == 0)
        _call(cu.cuEventRecordWithFlags, end, handle, in_graph)
        graph = _call(cu.cuStreamEndCapture, handle)
        program = _call(cu.cuGraphInstantiate, graph, 0)
        spans = []
        for _ in range(3):
            with torch.cuda.stream(stream):
                evicting.max()
            _call(cu.cuGraphLaunch, program, handle)
            stream.synchronize()
            spans.append(_call(cu.cuEventElapsedTime, start, end))
        _call(cu.cuGraphExecDestroy, program)
        _call(cu.cuGraphDestroy, graph)
        time.sleep(min(spans) / 1e3)  # Or the power limit would lower the clock.
        return 1e3 * min(spans) / call


@functools.cache
def _fixtures() -> tuple[torch.cuda.Stream, Any, Any, torch.Tensor]:
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    evicting = torch.zeros(3 * l2_bytes // 4, dtype=torch.float32, device="cuda")
    return torch.cuda.Stream(), _call(cu.cuEventCreate, 0), _call(cu.cuEventCreate, 0), evicting
