"""The vendor's two-phase API, and the packings that its arguments come in."""

from ascendjax._src.formats.layouts import pack_fp4, pack_fractal_nz, unpack_fp4, unpack_fractal_nz
from ascendjax._src.formats.scale_words import pack_scale, unpack_scale
from ascendjax._src.ops.aclnn import (
    Executor,
    matmul_reduce_scatter_v2,
    matmul_reduce_scatter_v2_get_workspace_size,
)
from ascendjax._src.ops.group_size import pack_group_size, unpack_group_size

__all__ = [
    "Executor",
    "matmul_reduce_scatter_v2",
    "matmul_reduce_scatter_v2_get_workspace_size",
    "pack_fp4",
    "pack_fractal_nz",
    "pack_group_size",
    "pack_scale",
    "unpack_fp4",
    "unpack_fractal_nz",
    "unpack_group_size",
    "unpack_scale",
]
