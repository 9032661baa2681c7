"""One of two local processes that run a tensor-parallel MLP. Takes a port and its rank."""

import functools
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jaxlib import _jax

import jax_fp4
import oracle

# Left alone, the collectives would listen on whatever address the host name has.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(
    address,
    2,
    int(sys.argv[2]),
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)

x, xv = oracle.random_dense(0, (4, 32), np.float32)
up, upv = oracle.random_fp4(1, (64, 32), "nvfp4")
down, downv = oracle.random_fp4(2, (32, 64), "mxfp4")


def mlp(x, up, down):
    return jax.nn.relu(x @ up) @ down


def place(mesh, w, *spec):
    sharding = jax_fp4.shardings(w, NamedSharding(mesh, jax.P(*spec)))
    return jax.device_put(jax.tree.map(np.asarray, w), sharding)


for axis_type in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((2,), ("model",), axis_types=(axis_type,))
    weights = place(mesh, up.T, None, "model"), place(mesh, down.T, "model")
    assert not weights[0].data.is_fully_addressable
    y = jax.jit(mlp)(x, *weights)
    oracle.assert_product(y, np.maximum(xv @ upv.T, 0), downv.T, 1e-4)
print("equal")
