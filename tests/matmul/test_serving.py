"""Export, the persistent compilation cache, several processes, and CUDA graphs."""

import functools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle
from jax_fp4._backend import dispatch, fingerprint
from jax_fp4_kernels.core import tuning
from jax_fp4_kernels.core.target import TARGETS

matmul32 = functools.partial(jax_fp4.matmul, out_dtype=jnp.float32)
two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
X, XV = oracle.random_dense(0, (4, 64))
W, WV = oracle.random_fp4(1, (8, 64), "nvfp4")


def round_trip(exported):
    pytest.importorskip("flatbuffers")
    return jax.export.deserialize(exported.serialize()).call


def test_export_takes_an_adapted_weight():
    x, a, b = XV.astype(np.float32), np.eye(64, 2, dtype=np.float32), np.ones((2, 8), np.float32)
    w = jax_fp4.lora.Adapted(W.T, a, b, 0.25)
    exported = jax.export.export(jax.jit(functools.partial(matmul32, precision="highest")))(x, w)
    oracle.assert_product(round_trip(exported)(x, w), XV, WV.T + 0.25 * a @ b)


def test_export_on_one_device_runs_no_python():
    exported = jax.export.export(jax.jit(matmul32))(X, W.T)
    assert "custom_call @jax_fp4" in exported.mlir_module()
    assert "callback" not in exported.mlir_module()
    oracle.assert_product(round_trip(exported)(X, W.T), XV, WV.T)


def test_export_for_several_platforms(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setenv("JAX_FP4_TARGET", "sm_90")
    exported = jax.export.export(jax.jit(matmul32), platforms=("cpu", "cuda", "tpu"))(X, W.T)
    text = exported.mlir_module()
    assert [text.count(s) for s in ("@jax_fp4_cpu", "@jax_fp4_launch", "hlo.dot_general")] == [
        1,
        1,
        1,
    ]
    oracle.assert_product(round_trip(exported)(X, W.T), XV, WV.T)


def test_export_with_a_symbolic_size_takes_the_reference_and_says_so():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 64"), X.dtype)
    with pytest.warns(jax_fp4.FallbackWarning, match="symbolic"):
        exported = jax.export.export(jax.jit(matmul32))(x, W.T)
    oracle.assert_product(round_trip(exported)(X[:3], W.T), XV[:3], WV.T)


@two_devices
@pytest.mark.parametrize("mode", ["shard_map", "explicit"])
def test_export_for_an_abstract_mesh(mode):
    mesh = jax.make_mesh((2,), ("k",))
    specs = P(None, "k"), jax_fp4.shardings(W.T, P("k"))
    layer = matmul32
    if mode == "shard_map":
        layer = jax.shard_map(
            lambda x, w: jax.lax.psum(matmul32(x, w), "k"),
            mesh=mesh.abstract_mesh,
            in_specs=specs,
            out_specs=P(),
        )

    def abstract(x, spec):
        sharding = NamedSharding(mesh.abstract_mesh, spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    call = round_trip(jax.export.export(jax.jit(layer))(*jax.tree.map(abstract, (X, W.T), specs)))
    with jax.set_mesh(mesh):
        oracle.assert_product(call(*jax.device_put((X, W.T), specs)), XV, WV.T)


def automatic_layer():
    mesh = jax.make_mesh((2,), ("n",), axis_types=(AxisType.Auto,))
    return X, jax.device_put(W.T, jax_fp4.shardings(W.T, NamedSharding(mesh, P(None, "n"))))


@two_devices
def test_export_with_automatic_axes_says_that_it_gathers():
    with pytest.warns(jax_fp4.FallbackWarning, match="exported"):
        exported = jax.export.export(jax.jit(matmul32))(*automatic_layer())
    oracle.assert_product(round_trip(exported)(*automatic_layer()), XV, WV.T)


@two_devices
def test_the_outer_call_changes_with_all_that_picks_the_kernel(monkeypatch):
    def text(**options):
        lowered = jax.jit(lambda x, w: matmul32(x, w, **options)).lower(*automatic_layer())
        return re.sub(r'backend_config = "\d+"', "", lowered.as_text())

    seen = [text(), text(kernel="reference"), text(quantize_a="fp8")]
    assert text() == seen[0]
    for module, name, value in [
        (fingerprint, "_sources", "edited"),
        (tuning, "fingerprint", "tuned"),
        (dispatch, "target_of", TARGETS["sm_100"]),
        (fingerprint, "_compilers", [("triton", "99")]),
    ]:
        monkeypatch.setattr(module, name, lambda *_, value=value: value)
        seen.append(text())
    assert len(set(seen)) == len(seen)


def start(script, *arguments, devices):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "PYTHONPATH": os.pathsep.join([str(Path(oracle.__file__).parent), *sys.path]),
    }
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def last_line(*children):
    try:
        outputs = [child.communicate(timeout=300)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0] * len(children)
    return [output.splitlines()[-1] for output in outputs]


def test_the_compilation_cache_hits_in_a_fresh_process_unless_the_kernels_changed(tmp_path):
    assert last_line(start("cached_program.py", tmp_path, "old", devices=2)) == ["miss miss"]
    assert last_line(start("cached_program.py", tmp_path, "new", devices=2)) == ["hit hit miss"]


def test_a_tensor_parallel_mlp_across_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    children = [start("distributed_program.py", port, rank, devices=1) for rank in range(2)]
    assert last_line(*children) == ["equal"] * 2


def decode_step(x, layers):
    for up, down in layers:
        x += jax_fp4.matmul(jax.nn.silu(x @ up), down, quantize_a="mxfp4")
    return x


@pytest.mark.gpu
def test_a_decode_step_is_captured_whole_in_one_command_buffer(tmp_path):
    x = oracle.random_dense(0, (1, 256))[0]
    layers = [
        [oracle.random_fp4(i + j, (256, 256), "nvfp4")[0].T for j in (0, 9)] for i in range(3)
    ]
    step = jax.jit(decode_step, compiler_options={"xla_dump_to": str(tmp_path)})
    compiled = step.lower(x, layers).compile()
    first, *replays = (np.asarray(compiled(x, layers), np.float32) for _ in range(4))
    assert np.isfinite(first).all() and all((replay == first).all() for replay in replays)

    thunks = max(tmp_path.glob("*thunk_sequence*.txt"), key=lambda path: "after" in path.name)
    outermost = re.findall(r"^\d+: (k\w+)", thunks.read_text(), re.MULTILINE)
    assert outermost == ["kCommandBuffer"], thunks.read_text()


@pytest.mark.gpu
def test_the_profiler_shows_the_kernels_name(tmp_path):
    f = jax.jit(matmul32)
    f(X, W.T).block_until_ready()
    with jax.profiler.trace(tmp_path):
        f(X, W.T).block_until_ready()
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    on_gpu = (plane for plane in profile.planes if "GPU" in plane.name)
    names = {event.name for plane in on_gpu for line in plane.lines for event in line.events}
    assert any(name.startswith(jax_fp4.explain(X, W.T).kernel) for name in names), names
