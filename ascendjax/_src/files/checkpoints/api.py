"""`load_checkpoint` and `save_checkpoint`.

They import the rest of this folder when they are called, so that importing `ascendjax.files` does
not load JAX.
"""

import os
from collections.abc import Mapping
from typing import Any, Literal

from numpy.typing import DTypeLike

from ascendjax._src.files.stored import check_path


def load_checkpoint(
    folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None
) -> dict[str, Any]:
    """Loads a folder of msmodelslim, compressed-tensors, DeepSeek-style FP8 or plain floats.

    The codes and scales are those in the files; nothing is quantized again. All headers are
    checked before any data is read.

    Args:
        folder: holds the safetensors files and their JSON files.
        dtype: the model's, which is bfloat16, float16 or float32. If it is given, the float tensors
            are cast to it. By default it comes from `config.json`, and they keep their dtypes.

    Returns:
        A flat dict of JAX arrays, by tensor name. For a quantized layer P, `"P.weight"` is a
        `QuantizedLinear` of shape `(n, k)`, which holds the layer's other tensors. `"P.bias"` stays
        in the dict too, in the model's dtype.

    Raises:
        AscendError: a file is missing or damaged, or a tensor, label or setting is not known.

    Examples:
        >>> w = aj.quantize(jnp.ones((4, 64)), aj.Quantizer("int8", "channel"))
        >>> layer = aj.QuantizedLinear(w, "int8", dtype=jnp.bfloat16)
        >>> aj.files.save_checkpoint("tiny", {"up.weight": layer}, format="modelslim", force=True)
        >>> aj.files.load_checkpoint("tiny")["up.weight"].shape
        (4, 64)
    """
    from ascendjax._src.files.checkpoints.load import load

    check_path(folder, "folder")
    return load(folder, dtype)


def save_checkpoint(
    folder: str | os.PathLike[str],
    params: Mapping[str, Any],
    *,
    format: Literal["modelslim", "compressed-tensors"],
    config: Mapping[str, Any] | None = None,
    force: bool = False,
) -> None:
    """Saves a model as a folder that serving stacks load. Either all files are written, or none.

    A layer that the format cannot hold is refused. `"P.bias"` becomes the bias of `"P.weight"`.

    Args:
        folder: it is created if necessary. Other files in it, such as a tokenizer's, are kept.
        params: a flat dict by tensor name, as `load_checkpoint` returns it.
        format: "modelslim" or "compressed-tensors".
        config: the content of the model's `config.json`, which serving stacks need. Its dtype and
            its `quantization_config` are set from `params`.
        force: replace the checkpoint and the `config.json` that the folder holds. If that file
            has the model's settings, `config` is required.

    Examples:
        >>> w = aj.quantize(jnp.ones((8, 128)), aj.Recipe.preset("w4a16").w)
        >>> params = {"up.weight": aj.QuantizedLinear(w, "w4a16", dtype=jnp.bfloat16)}
        >>> aj.files.save_checkpoint("tiny", params, format="compressed-tensors", force=True)
        >>> aj.files.read_tensor("tiny/model.safetensors", name="up.weight_packed").shape
        (8, 16)
    """
    from ascendjax._src.files.checkpoints.save import save

    check_path(folder, "folder")
    save(folder, params, format, config, force)
