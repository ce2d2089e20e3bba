"""The vendor's two-phase API, its static quantizer, and the packings of their arguments."""

from ascendjax._src.formats.layouts import (
    pack_fp4,
    pack_fractal_nz,
    pack_int4,
    unpack_fp4,
    unpack_fractal_nz,
    unpack_int4,
)
from ascendjax._src.formats.scale_words import pack_scale, unpack_scale
from ascendjax._src.ops.aclnn import (
    Executor,
    matmul_reduce_scatter_v2,
    matmul_reduce_scatter_v2_get_workspace_size,
)
from ascendjax._src.ops.call import pack_group_size, unpack_group_size
from ascendjax._src.quantization.ascend_quant import ascend_quant

__all__ = [
    "Executor",
    "ascend_quant",
    "matmul_reduce_scatter_v2",
    "matmul_reduce_scatter_v2_get_workspace_size",
    "pack_fp4",
    "pack_fractal_nz",
    "pack_group_size",
    "pack_int4",
    "pack_scale",
    "unpack_fp4",
    "unpack_fractal_nz",
    "unpack_group_size",
    "unpack_int4",
    "unpack_scale",
]
