"""A differentiable JAX reference for Huawei Ascend's low-precision arithmetic."""

# Names resolve on first use, so that the command line's help starts no JAX.
import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ascendjax import aclnn as aclnn
    from ascendjax import files as files
    from ascendjax import reference as reference
    from ascendjax import vector as vector
    from ascendjax._src.errors import AscendError as AscendError
    from ascendjax._src.errors import AscendWarning as AscendWarning
    from ascendjax._src.formats.codecs import decode as decode
    from ascendjax._src.formats.codecs import encode as encode
    from ascendjax._src.host_arrays import to_torch as to_torch
    from ascendjax._src.layers.dot_general import dot_general_with as dot_general_with
    from ascendjax._src.layers.dot_general import einsum_with as einsum_with
    from ascendjax._src.layers.linear import column_parallel_linear as column_parallel_linear
    from ascendjax._src.layers.linear import linear as linear
    from ascendjax._src.layers.linear import row_parallel_linear as row_parallel_linear
    from ascendjax._src.layers.ragged_dot import ragged_dot_with as ragged_dot_with
    from ascendjax._src.layers.recipe import Recipe as Recipe
    from ascendjax._src.metrics.compare import Comparison as Comparison
    from ascendjax._src.metrics.compare import Mismatch as Mismatch
    from ascendjax._src.metrics.compare import compare as compare
    from ascendjax._src.metrics.standards import Outcome as Outcome
    from ascendjax._src.model.calibrate import calibrate as calibrate
    from ascendjax._src.model.products import RowParallel as RowParallel
    from ascendjax._src.model.quantize import quantize_model as quantize_model
    from ascendjax._src.model.reports import describe_model as describe_model
    from ascendjax._src.model.reports import sensitivity as sensitivity
    from ascendjax._src.ops.api import all_gather_matmul as all_gather_matmul
    from ascendjax._src.ops.api import grouped_matmul as grouped_matmul
    from ascendjax._src.ops.api import matmul as matmul
    from ascendjax._src.ops.api import matmul_all_reduce as matmul_all_reduce
    from ascendjax._src.ops.api import matmul_reduce_scatter as matmul_reduce_scatter
    from ascendjax._src.ops.api import quant_matmul as quant_matmul
    from ascendjax._src.ops.reduce import reduce_scatter as reduce_scatter
    from ascendjax._src.ops.simulate import simulate as simulate
    from ascendjax._src.ops.simulate import use_virtual_devices as use_virtual_devices
    from ascendjax._src.quantization.array import QuantizedArray as QuantizedArray
    from ascendjax._src.quantization.array import split_k as split_k
    from ascendjax._src.quantization.quantize import fake_quantize as fake_quantize
    from ascendjax._src.quantization.quantize import quantize as quantize
    from ascendjax._src.quantization.quantizer import Quantizer as Quantizer
    from ascendjax._src.vector.instructions import ands as ands
    from ascendjax._src.vector.params import BinaryConfig as BinaryConfig
    from ascendjax._src.vector.params import UnaryRepeatParams as UnaryRepeatParams
    from ascendjax._src.verification.quantized.verify import verify_quantized as verify_quantized
    from ascendjax._src.verification.report import Finding as Finding
    from ascendjax._src.verification.report import Report as Report
    from ascendjax._src.verify import assert_verifies as assert_verifies
    from ascendjax._src.verify import verify as verify

_HOMES = {
    "AscendError": "errors",
    "AscendWarning": "errors",
    "decode": "formats.decode",
    "encode": "formats.encode",
    "to_torch": "host_arrays",
    "dot_general_with": "layers.dot_general",
    "einsum_with": "layers.einsum",
    "ragged_dot_with": "layers.ragged_dot",
    "fake_quantize": "quantization.fake",
    "column_parallel_linear": "layers.linear",
    "linear": "layers.linear",
    "row_parallel_linear": "layers.linear",
    "Recipe": "layers.recipe",
    "calibrate": "model.calibrate",
    "describe_model": "model.describe",
    "quantize_model": "model.quantize",
    "RowParallel": "model.rules",
    "sensitivity": "model.sensitivity",
    "use_virtual_devices": "ops.devices",
    "all_gather_matmul": "ops.api",
    "matmul_reduce_scatter": "ops.api",
    "quant_matmul": "ops.api",
    "matmul": "ops.layer_api",
    "matmul_all_reduce": "ops.layer_api",
    "grouped_matmul": "ops.layer_api",
    "reduce_scatter": "ops.reduce",
    "simulate": "ops.simulate",
    "QuantizedArray": "quantization.array",
    "quantize": "quantization.quantize",
    "Quantizer": "quantization.quantizer",
    "split_k": "quantization.split",
    "ands": "vector.instructions",
    "BinaryConfig": "vector.params",
    "UnaryRepeatParams": "vector.params",
    "compare": "metrics.compare",
    "Comparison": "metrics.comparison",
    "Mismatch": "metrics.comparison",
    "Outcome": "metrics.standards",
    "Finding": "verification.report",
    "Report": "verification.report",
    "assert_verifies": "verification.verify",
    "verify": "verification.verify",
    "verify_quantized": "verification.quantized.verify",
}
_SUBMODULES = ("aclnn", "files", "reference", "vector")

__version__ = "0.2.0"

# Hidden from type checkers: to them, a module with __getattr__ has every name, misspelt ones too.
if not _typing.TYPE_CHECKING:
    __all__ = [*_HOMES, *_SUBMODULES]

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _importlib.import_module(f"ascendjax.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'ascendjax' has no attribute {name!r}")
        value = getattr(_importlib.import_module(f"ascendjax._src.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
