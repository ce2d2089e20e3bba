"""Folders that msmodelslim, llmcompressor and transformers wrote, with those tools' own results."""

import dataclasses
import json

import numpy as np
import pytest

import ascendjax as aj
from tests.checkpoint_folders import BF16, DESCRIPTION, stored_bytes
from tests.selection import quick_cases

# The largest relative L2 distance of an output, in percent. Each tool simulates a layer in its own
# way: docs/checkpoints.md lists the differences.
LIMITS = {
    **dict.fromkeys(["ct_fp8_block", "ct_fp8_channel"], 1.7),
    **dict.fromkeys(["ct_w8a8_dynamic", "ct_w8a8_static"], 1.0),
    **dict.fromkeys(["ct_w4a16", "ct_w4a16_asym", "ct_w8a16", "ms_w8a16", "ds_fp8_block"], 0.25),
    **dict.fromkeys(["ct_mxfp4", "ms_mxfp4", "ms_mxfp8", "ms_w4a16_channel"], 0.001),
    **dict.fromkeys(["ms_w4a16_group_asym", "ms_w4a16_group_asym_v0"], 0.9),
    **dict.fromkeys(["ms_w4a8", "ms_w8a8_dynamic"], 0.9),
    **{"ms_w8a8_static_fp16": 0.05, "ms_w8a8_static_v0": 0.002},
    **{"ms_fp8_dynamic": 3.8, "ms_w8a8_mix": 2.3},
}
TOOLS_MX_OPTIONS = {
    "ct_mxfp4": {"scale_rule": "round_amax"},
    "ms_mxfp4": {"scale_rule": "round_amax", "rounding": "ties_away"},
    "ms_mxfp8": {"rounding": "ties_away"},
}
# These folders have no config.json.
OLDER_API = {x: BF16 for x in LIMITS if x.startswith("ms_w4a16")} | {"ms_w8a8_static_v0": "float16"}
CURRENT = [name for name in LIMITS if name not in OLDER_API and name != "ds_fp8_block"]


def percent(actual, expected):
    return 100 * np.linalg.norm(np.asarray(actual, "f4") - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", quick_cases(LIMITS, "ms_w8a8_static_fp16", "ct_w8a8_dynamic"))
def test_weights_and_outputs_are_the_tools(conformance_dir, name):
    folder = conformance_dir / "checkpoints" / name
    params = aj.files.load_checkpoint(folder, dtype=OLDER_API.get(name))
    expected = np.load(folder / "expected.npz")
    for path in ("model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"):
        layer, x, y = params[f"{path}.weight"], expected[f"{path}.x"], expected.get(f"{path}.y")
        if (theirs := expected.get(f"{path}.w_rows_0_to_16")) is not None:
            ours = np.asarray(layer.dequantize())[:16]
            if "group_asym" in name:
                assert percent(ours, theirs) < 0.03
            else:
                np.testing.assert_array_equal(ours.astype(BF16), theirs.astype(BF16))
        if name in TOOLS_MX_OPTIONS:
            quantizer = dataclasses.replace(layer.recipe.x, **TOOLS_MX_OPTIONS[name])
            layer, x = dataclasses.replace(layer, recipe=aj.Recipe(quantizer, None)), x.astype(BF16)
        if y is None:
            layer = dataclasses.replace(layer, recipe=aj.Recipe(None, None))
            y = expected[f"{path}.y_weight_only"]
        assert percent(layer(x), y) < LIMITS[name]


@pytest.mark.parametrize("name", quick_cases(CURRENT, "ms_w8a8_static_fp16", "ct_w4a16_asym"))
def test_saving_gives_the_tools_files_again(conformance_dir, tmp_path, name):
    folder = conformance_dir / "checkpoints" / name
    format = "modelslim" if name.startswith("ms") else "compressed-tensors"
    aj.files.save_checkpoint(tmp_path, aj.files.load_checkpoint(folder), format=format)
    assert stored_bytes(tmp_path) == stored_bytes(folder)
    document = DESCRIPTION if format == "modelslim" else "config.json"
    ours, theirs = (json.loads((x / document).read_text()) for x in (tmp_path, folder))
    if format == "modelslim":
        # The tool says FLOAT for a model that is all W4A8.
        assert ours == theirs | ({"model_quant_type": "W4A8_DYNAMIC"} if name == "ms_w4a8" else {})
        return
    ours, theirs = (x["quantization_config"]["config_groups"]["group_0"] for x in (ours, theirs))
    for key, value in ours.items():
        is_table = isinstance(value, dict)
        assert value.items() <= theirs[key].items() if is_table else value == theirs[key]
