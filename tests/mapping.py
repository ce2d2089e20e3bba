"""The ways to map a function over ranks. Each takes and gives arrays with a leading rank axis."""

import functools

import jax
from jax.sharding import Mesh, PartitionSpec

AXIS = "r"


def _shard_map(f, check_vma):
    @jax.jit
    def mapped(*args):
        mesh = Mesh(jax.devices()[: len(jax.tree.leaves(args)[0])], (AXIS,))
        spec = PartitionSpec(AXIS)

        def one_rank(*own):
            return f(*jax.tree.map(lambda x: x[0], own))[None]

        return jax.shard_map(
            one_rank, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma
        )(*args)

    return mapped


MAPS = {
    "pmap": functools.partial(jax.pmap, axis_name=AXIS),
    "vmap": functools.partial(jax.vmap, axis_name=AXIS),
    "shard_map": functools.partial(_shard_map, check_vma=True),
    "shard_map_unchecked": functools.partial(_shard_map, check_vma=False),
}
