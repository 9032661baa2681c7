"""One of two local processes that save a sharded adapter. Takes a folder, a port and its rank."""

import functools
import sys

import jax
import numpy as np
from jaxlib import _jax

from jax_fp4 import lora

folder, address, rank = sys.argv[1], f"127.0.0.1:{sys.argv[2]}", int(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
# Left alone, the collectives would listen on whatever address the host name has.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, rank, **options)

mesh = jax.make_mesh((jax.device_count(),), ("x",))
a = jax.device_put(np.arange(64.0).reshape(32, 2), jax.NamedSharding(mesh, jax.P("x")))
b = jax.device_put(np.arange(16.0).reshape(2, 8), jax.NamedSharding(mesh, jax.P()))
assert not a.is_fully_addressable
lora.save(folder, {"w": lora.Adapted(None, a, b)})
