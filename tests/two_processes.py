"""One of two processes that train together. Run by `test_devices.py`."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import METHODS, assert_same_path, big_batch, count, loss

import accumax

if __name__ == "__main__":
    address, index = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    from test_devices import BATCHES, PARAMS, mesh_of, replicated, run  # These make arrays.

    make, plain = METHODS["gated_adamw"]
    mesh, tx = mesh_of((2,)), make(0.05, 2)
    own_half = jax.tree.map(lambda x: np.split(np.array(x), 2)[index], BATCHES)
    shared = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), own_half)
    step = replicated(accumax.make_step(loss, tx, weight_fn=count, axis_name="data"), mesh)
    found = jax.device_get(run(step, tx, shared)[0])
    assert_same_path(found, big_batch(plain(0.05), PARAMS, BATCHES)[0], PARAMS, 1e-3)
