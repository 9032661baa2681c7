"""Times the CPU kernel beside `jnp.matmul` and, given `--ggml`, beside llama.cpp's kernels.

    python benchmarks/cpu.py --size 8192 --rows 1 --ggml "$CONDA_PREFIX/lib"

As in a model, one call multiplies by several different weights, so that none stays in the cache.
With `--cached` they all use one weight, again and again. Contenders take turns, use every core, and
have their results checked. Build ggml with GGML_NATIVE=ON: conda-forge's build has no AVX.
"""

import argparse
import ctypes
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import jax_fp4
from jax_fp4._cli import wall_clock

Contender = Callable[[], Any]  # Runs every product, and returns the first.


class Ggml:
    """The part of ggml's C interface that a product needs."""

    FLOAT32, MXFP4 = 0, 39

    class Options(ctypes.Structure):
        _fields_ = (("size", ctypes.c_size_t), ("at", ctypes.c_void_p), ("lazy", ctypes.c_bool))

    def __init__(self, folder: Path) -> None:
        self.library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self.backend = self.call("ggml_backend_cpu_init")
        self.call("ggml_backend_cpu_set_n_threads", self.backend, len(os.sched_getaffinity(0)))

    def call(self, name: str, *arguments: Any) -> int:
        function = self.library[name]
        function.restype = ctypes.c_void_p
        return function(*(ctypes.c_void_p(a) if isinstance(a, int) else a for a in arguments))

    def contender(self, x: np.ndarray, w: jax_fp4.FP4Array, copies: int, repack: bool) -> Contender:
        n, k = w.shape
        data = np.asarray(w.data)
        codes = np.stack([data & 15, data >> 4], -1).reshape(n, k // 32, 2, 16)
        halves = codes[:, :, 0] | codes[:, :, 1] << 4
        blocks = np.concatenate([np.asarray(w.scales)[..., None], halves], -1)

        stored, rest = (self.call("ggml_init", self.Options(1 << 22, None, True)) for _ in "ab")
        weights = [self.call("ggml_new_tensor_2d", stored, self.MXFP4, k, n) for _ in range(copies)]
        rows = self.call("ggml_new_tensor_2d", rest, self.FLOAT32, k, len(x))
        products = [self.call("ggml_mul_mat", rest, each, rows) for each in weights]
        graph = self.call("ggml_new_graph", rest)
        for product in products:
            self.call("ggml_build_forward_expand", graph, product)
        plain = "ggml_backend_cpu_buffer_type"
        kind = "_Z35ggml_backend_cpu_repack_buffer_typev" if repack else plain
        self.call("ggml_backend_alloc_ctx_tensors_from_buft", stored, self.call(kind))
        self.call("ggml_backend_alloc_ctx_tensors_from_buft", rest, self.call(plain))
        for tensor, content in [(rows, x), *((each, blocks) for each in weights)]:
            self.call("ggml_backend_tensor_set", tensor, content.ctypes.data, 0, content.nbytes)
        out = np.empty((len(x), n), np.float32)

        def run() -> np.ndarray:
            self.call("ggml_backend_graph_compute", self.backend, graph)
            self.call("ggml_backend_tensor_get", products[0], out.ctypes.data, 0, out.nbytes)
            return out

        return run


def in_jax(x: jax.Array, w: Any, copies: int) -> Contender:
    weights = [jax.tree.map(jnp.copy, w) for _ in range(copies)]
    products = jax.jit(lambda x, weights: [x @ each for each in weights])
    return lambda: jax.block_until_ready(products(x, weights))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=4096, help="N and K")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 64, 512], help="M")
    parser.add_argument("--dtype", default="float32", help="of jax_fp4's activations")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cached", action="store_true", help="let the weights stay in the cache")
    parser.add_argument("--ggml", type=Path, help="the folder of libggml-cpu.so")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    rng = np.random.default_rng(0)
    dense = rng.standard_normal((args.size, args.size), np.float32)
    weights = {format: jax_fp4.quantize(dense, format) for format in ("mxfp4", "nvfp4")}
    values = {format: w.dequantize().T for format, w in weights.items()}
    ggml = Ggml(args.ggml) if args.ggml else None

    table = []
    for m in args.rows:
        x = jnp.asarray(rng.standard_normal((m, args.size)), args.dtype)
        x32 = x.astype(jnp.float32)
        # With many rows, arithmetic hides the reading of the weights, so fewer copies do.
        copies = max(1, (256 << 20) // weights["mxfp4"].nbytes // max(1, m // 8))
        copies = 1 if args.cached else copies
        contenders = {format: in_jax(x, w.T, copies) for format, w in weights.items()}
        contenders["jnp.matmul"] = in_jax(x32, values["mxfp4"], copies)
        if ggml:
            for name, repack in ("ggml", False), ("ggml, repacked", True):
                contenders[name] = ggml.contender(np.asarray(x32), weights["mxfp4"], copies, repack)
        for name, run in contenders.items():
            want = x32 @ values.get(name, values["mxfp4"])
            # ggml rounds activations to int8.
            np.testing.assert_allclose(np.float32(run()), want, atol=0.03 * abs(want).max())
        seconds = wall_clock.take_turns(contenders, rounds=args.rounds, calls=5, pause=0.25)
        medians = {name: statistics.median(each) / copies for name, each in seconds.items()}
        table.append({"M": m} | {f"{name}, ms": 1e3 * each for name, each in medians.items()})
        speeds = np.divide(seconds["jnp.matmul"], [seconds[format] for format in weights])
        table[-1]["times as fast, by round"] = f"{speeds.min():.1f} to {speeds.max():.1f}"
    print(tabulate(table, headers="keys", tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
