"""Times torch's bfloat16 product and Humming in a worker process, with the same clock as ours."""

import contextlib
import ctypes
import dataclasses
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

from jax_fp4._backend.verify import relative_error
from jax_fp4._cli import timing
from jax_fp4._cli.bench import data, worker
from jax_fp4._cli.bench.cases import Case
from jax_fp4_kernels import probes
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.target import TARGETS

# A function of the weights' tensors, and those tensors.
Peer = tuple[Callable[[list[torch.Tensor]], torch.Tensor], list[torch.Tensor]]


def _prepare(jobs: list[worker.Job]) -> list[worker.Measure]:
    torch.cuda.init()
    # Humming compiles in processes of its own, so threads are enough to fill the cores.
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        # One job for each matrix goes first, or threads would each make a copy of what they share.
        firsts = {(_any_rows(case), contender): (case, contender) for case, contender in jobs}
        wait([threads.submit(_warmed, *job) for job in firsts.values()])
        futures = [threads.submit(_warmed, *job) for job in jobs]
    # Humming does not promise that its set-up is thread-safe, so failed jobs are retried alone.
    with ThreadPoolExecutor(1) as thread:
        futures = [
            thread.submit(_warmed, *job) if future.exception() else future
            for job, future in zip(jobs, futures, strict=True)
        ]
    _clock()
    return [functools.partial(_measure, *job, f) for job, f in zip(jobs, futures, strict=True)]


def _warmed(case: Case, contender: str) -> Peer:
    if contender == "cublas":
        run, tensors = _cublas(case)
    else:
        with contextlib.suppress(AssertionError, RuntimeError, ValueError):
            run, tensors = _humming(case, contender, padded=False)
            run(tensors)
            return run, tensors
        run, tensors = _humming(case, contender, padded=True)
    run(tensors)
    return run, tensors


def _kind(contender: str) -> str:
    return "fp8" if contender == "humming:fp8" else "dense"


def _gather(rows: np.ndarray, picks: np.ndarray) -> torch.Tensor:
    pool = torch.from_numpy(rows).cuda()
    pool = pool.bfloat16() if pool.is_floating_point() else pool
    return pool[torch.from_numpy(picks).cuda()]


def _is_grouped(case: Case) -> bool:
    return case.set == "experts"


def _group_bounds(case: Case) -> torch.Tensor:
    return torch.from_numpy(np.cumsum([0, *data.group_sizes(case)])).cuda()


def _any_rows(case: Case) -> Case:
    """A key that is equal for cases that can share their weights."""
    return dataclasses.replace(case, m=1, label="")


@functools.cache
def _dense_weights(case: Case) -> torch.Tensor:
    pool, rows = data.weights(case)
    return _gather(pool.values, rows).squeeze(0)


def _cublas(case: Case) -> Peer:
    pool, rows = data.activations(case, "dense", 1 if _is_grouped(case) else case.batch)
    a, w = _gather(pool.values, rows).squeeze(0), _dense_weights(_any_rows(case))
    if not _is_grouped(case):
        return lambda tensors: a @ tensors[0].mT, [w]
    ends = _group_bounds(case)[1:].int()
    return lambda tensors: torch._grouped_mm(a, tensors[0].mT, offs=ends), [w]


@functools.cache
def _humming_layer(case: Case, kind: str, padded: bool) -> Any:
    """Humming has no batched product, so a batch is folded into N and shares one `a`."""
    from humming.layer import HummingLayer

    pool, rows = data.weights(case)
    rows = rows if _is_grouped(case) else rows.ravel()
    format = FORMATS[case.format]
    state = {
        "weight": _gather(pool.packed, rows).view(torch.int32),
        "weight_scale": _gather(pool.scales, rows).view(getattr(torch, format.scale_dtype)),
    }
    scheme = {"dtype": "float4e2m1", "group_size": format.block_size, "scale_dtype": "float8e8m0"}
    if format.has_global_scale:
        scheme |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
    with torch.device("cuda"):
        layer = HummingLayer(
            shape_n=rows.shape[-1],
            shape_k=case.k,
            weight_config=scheme,
            input_config={"dtype": "float8e4m3"} if kind == "fp8" else None,
            pad_n_to_multiple=256 if padded else 1,
            pad_k_to_multiple=128 if padded else 1,
            torch_dtype=torch.bfloat16,
            **({"num_experts": case.batch} if _is_grouped(case) else {}),
        )
    if format.has_global_scale:
        state["weight_scale_2"] = torch.full_like(layer.weight_scale_2, data.GLOBAL_SCALE)
    layer.load_from_tensors(state)
    layer.transform()
    return layer


def _humming(case: Case, contender: str, *, padded: bool) -> Peer:
    from humming.tune import get_heuristics_config

    pool, rows = data.activations(case, _kind(contender), 1)
    a = _gather(pool.values, rows[0])
    layer = _humming_layer(_any_rows(case), _kind(contender), padded)
    style = {"gemm_type": "grouped_contiguous"} if _is_grouped(case) else {}
    groups = {"expert_layout": _group_bounds(case), "compute_config": style} if style else {}
    # This is Humming's own choice for this M. By default it would compile those for every M.
    choice = get_heuristics_config(layer.humming_config, shape_m=case.m, **style)

    def run(tensors: list[torch.Tensor]) -> torch.Tensor:
        for parameter, tensor in zip(layer.parameters(), tensors, strict=True):
            parameter.data = tensor
        return layer(a, tuning_config=choice, **groups)

    return run, [parameter.data for parameter in layer.parameters()]


def _measure(case: Case, contender: str, prepared: "Future[Peer]") -> dict[str, Any]:
    run, tensors = prepared.result()
    torch.cuda.empty_cache()  # Frees the last graph's memory, since JAX holds most of the rest.
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    nbytes = sum(t.nbytes for t in tensors)
    copies = timing.cold_copies(data.bytes_read(case, nbytes), cache_bytes)
    calls = timing.calls_in_span(copies, case.fewest_calls, nbytes)
    weights = [[t.clone() for t in tensors] for _ in range(calls)]
    start, span = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()):
        run(weights[0])  # cuBLAS sets itself up for each thread and stream, but not in a capture.
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            _stamp(None, start)
            results = [run(w) for w in weights]
            _stamp(start, span)
        finally:
            graph.capture_end()
    spans = []
    for _ in range(timing.REPEATS + 2):
        graph.replay()
        spans.append(span.item() / 1e3)
        timing.rest(spans[-1])

    out = results[-1][..., data.checked_rows(case.m).tolist(), :].float().cpu().numpy()
    if _is_grouped(case):
        expected = data.grouped_product(case)
    elif contender == "cublas":
        expected = data.product(case, "dense")
    else:
        rows = data.activations(case, _kind(contender), 1)[1][0, data.checked_rows(case.m)]
        pools = data.pool_product(_kind(contender), case.format, case.k)
        expected = pools[rows[:, None], data.weights(case)[1].ravel()]
    return timing.summary(spans[2:], calls, calls) | {"error": relative_error(out, expected)}


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@functools.cache
def _clock() -> Any:
    torch.cuda.synchronize()  # Makes torch's context current.
    major, minor = torch.cuda.get_device_capability()
    image = probes.binary(TARGETS[f"sm_{major}{minor}"]).image
    _, module = driver.cuModuleLoadData(image)
    return driver.cuModuleGetFunction(module, probes.CLOCK.encode())[1]


def _stamp(since: torch.Tensor | None, out: torch.Tensor) -> None:
    pointers = (0 if since is None else since.data_ptr(), out.data_ptr())
    arguments = (pointers, (ctypes.c_void_p, ctypes.c_void_p))
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    (status,) = driver.cuLaunchKernel(_clock(), 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the clock kernel did not launch: {status}")


if __name__ == "__main__":
    worker.serve(_prepare)
