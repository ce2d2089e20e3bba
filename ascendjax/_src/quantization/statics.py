"""The static fields of a QuantizedArray as JSON, for saved files and for `jax.export`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, get_args

from ascendjax._src.errors import AscendError, check_choice, static_int
from ascendjax._src.quantization.default_axis import AxisSource
from ascendjax._src.quantization.quantizer import Quantizer

# quantizer, axis, k, kept and axis_source.
Statics = tuple[Quantizer, int, int, int | None, AxisSource]

_EXPORT_VERSION = 1


def to_json(statics: Statics) -> dict[str, object]:
    """The fields as plain values."""
    quantizer, axis, k, kept, source = statics
    sizes = {"k": int(k), "kept": None if kept is None else int(kept)}
    return {"quantizer": dataclasses.asdict(quantizer), "axis": axis, "axis_is": source} | sizes


def from_json(fields: Mapping[str, Any]) -> Statics:
    """The inverse of `to_json`."""
    axis, source = static_int("axis", fields["axis"], high=-1), fields["axis_is"]
    check_choice("axis_is", source, get_args(AxisSource))
    kept = None if fields["kept"] is None else static_int("kept", fields["kept"], 0)
    return Quantizer(**fields["quantizer"]), axis, static_int("k", fields["k"], 0), kept, source


def serialize(statics: Statics) -> bytes:
    """The fields as `jax.export` stores them."""
    return json.dumps({"version": _EXPORT_VERSION} | to_json(statics)).encode()


def deserialize(data: bytes) -> Statics:
    """The inverse of `serialize`."""
    fields = json.loads(data)
    if fields["version"] != _EXPORT_VERSION:
        raise AscendError(
            f"The exported function has a QuantizedArray of version {fields['version']}, and this "
            f"release reads version {_EXPORT_VERSION}. Upgrade ascendjax."
        )
    return from_json(fields)
