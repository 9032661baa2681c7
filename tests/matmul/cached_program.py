"""Compiles a one-device and an automatically sharded product, and prints what the cache did.

With "new" as its second argument it then compiles the latter again, as if a kernel had changed.
"""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

import jax_fp4
import oracle
from jax_fp4._backend import fingerprint

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

x, xv = oracle.random_dense(0, (4, 64), np.float32)
w, wv = oracle.random_fp4(1, (8, 64), "nvfp4")
mesh = jax.make_mesh((2,), ("k",), axis_types=(AxisType.Auto,))
sharded = jax.device_put(w.T, jax_fp4.shardings(w.T, NamedSharding(mesh, jax.P("k"))))


def outcome(w):
    events.clear()
    oracle.assert_product(jax.jit(lambda x, w: x @ w)(x, w), xv, wv.T)
    return "hit" if "/jax/compilation_cache/cache_hits" in events else "miss"


outcomes = [outcome(w.T), outcome(sharded)]
if sys.argv[2] == "new":
    fingerprint._sources = lambda: "edited"
    outcomes.append(outcome(sharded))
print(*outcomes)
