"""`save_checkpoint`: the bytes that it writes, what it refuses, and what transformers loads."""

import dataclasses
import json
import os

import jax
import numpy as np
import pytest

import ascendjax as aj
from ascendjax.files import load_checkpoint, read_tensor, save_checkpoint
from tests.checkpoint_folders import (
    BF16,
    DESCRIPTION,
    KINDS,
    K,
    N,
    files_of,
    stored_bytes,
    write_folder,
)
from tests.selection import quick_cases

MS, CT = "modelslim", "compressed-tensors"
INT8, INT4 = aj.Quantizer("int8", "channel"), aj.Quantizer("int4", (1, 32))
WRITTEN = [kind for kind in KINDS if not kind.startswith("ds")]


@pytest.fixture
def loaded(tmp_path, rng):
    """Loads a folder that has one layer of a kind, named p."""

    def load(kind):
        return load_checkpoint(write_folder(tmp_path / kind, *files_of({"p": KINDS[kind](rng)})))

    return load


def layer_of(x, w, shape=(N, K), dtype=BF16, **fields):
    """A layer of arbitrary values, which needs no compilation."""
    template = jax.eval_shape(lambda x: aj.quantize(x, w, axis=-1), np.zeros(shape, "f4"))
    weight = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), template)
    return aj.QuantizedLinear(weight, aj.Recipe(x, w), dtype=dtype, **fields)


@pytest.mark.parametrize("kind", quick_cases(WRITTEN, "ms W8A8_MIX", "ms W4A8", "ct W4A16"))
def test_each_tensor_has_its_bytes_again(tmp_path, loaded, kind):
    params = loaded(kind)
    save_checkpoint(tmp_path / "out", params, format=MS if kind.startswith("ms") else CT)
    assert stored_bytes(tmp_path / "out") == stored_bytes(tmp_path / kind)
    assert jax.tree.structure(load_checkpoint(tmp_path / "out")) == jax.tree.structure(params)


@pytest.mark.parametrize(
    ("kind", "format"), [("ds float", CT), ("ms W4A16", CT), ("ct W4A16", MS), ("ct W4A8", MS)]
)
def test_a_layer_moves_to_another_format(tmp_path, loaded, kind, format):
    params = loaded(kind)
    if kind == "ds float":  # Its groups of x do not divide k, which compressed-tensors requires.
        params["p.weight"] = dataclasses.replace(params["p.weight"], recipe=aj.Recipe(None, None))
    save_checkpoint(tmp_path / "out", params, format=format)
    before, after = params["p.weight"], load_checkpoint(tmp_path / "out")["p.weight"]
    assert after.recipe == before.recipe
    np.testing.assert_array_equal(after.dequantize(), before.dequantize())


def test_float32_scales_and_a_transposed_weight_keep_their_values(tmp_path, rng):
    weight = aj.quantize(rng.normal(size=(K, K)).astype("f4"), INT4, axis=0)
    params = {
        "a.weight": aj.QuantizedLinear(weight, aj.Recipe(None, INT4), dtype=BF16),
        "b.weight": layer_of(INT8, INT8),
        "c.weight": layer_of(INT8, INT8),
    }
    save_checkpoint(tmp_path, params, format=CT)
    again = load_checkpoint(tmp_path)
    np.testing.assert_array_equal(again["a.weight"].dequantize(), weight.dequantize().T)
    assert all(again[name].recipe == params[name].recipe for name in params)


@pytest.mark.thorough
def test_a_bias_is_fused_by_its_name(tmp_path, loaded):
    """A new bias, in a layer with a stored quant_bias and in one without."""
    for kind in ("ms W8A8", "ct W8A8 static"):
        params = loaded(kind) | {"p.bias": np.arange(N).astype(BF16)}
        save_checkpoint(tmp_path / "out", params, format=MS, force=True)
        layer = load_checkpoint(tmp_path / "out")["p.weight"]
        codes, scale, bias = map(
            np.asarray, (layer.weight.codes, layer.deq_scale, layer.quant_bias)
        )
        assert np.abs(bias - (np.arange(N) / scale + 3 * codes.sum(1))).max() <= 1
        assert layer.bias.tolist() == list(range(N))


def test_the_json_files_describe_the_layers(tmp_path):
    params = {"a.weight": layer_of(None, INT4, bias=np.ones(N, "f4")), "b.weight": np.ones((2, 2))}
    config = {"model_type": "qwen2", "torch_dtype": "float32", "quantization_config": {"x": 1}}
    save_checkpoint(tmp_path, params, format=MS, config=config)
    assert json.loads((tmp_path / "config.json").read_text()) == {
        "model_type": "qwen2",
        **dict.fromkeys(["dtype", "torch_dtype"], "bfloat16"),
    }
    assert json.loads((tmp_path / DESCRIPTION).read_text()) == {
        **dict.fromkeys(["a.weight", "a.weight_scale", "a.weight_offset"], "W4A16"),
        **dict.fromkeys(["a.bias", "b.weight"], "FLOAT"),
        **{"version": "1.0.0", "model_quant_type": "W4A16", "group_size": 32},
        **{"metadata": {}, "optional": {}},
    }
    assert config["quantization_config"] == {"x": 1}


def test_a_static_scale_is_one_number_for_any_recipe(tmp_path):
    params = {"p.weight": layer_of(INT8, INT8, dtype="float16", x_scale=0.5)}
    save_checkpoint(tmp_path, params, format=MS)
    index = tmp_path / "quant_model_weights.safetensors.index.json"
    assert read_tensor(index, name="p.deq_scale").tolist() == [0x3F000000] * N
    assert read_tensor(index, name="p.input_offset").tolist() == [0]


def test_a_layer_that_the_format_cannot_hold_is_refused(tmp_path, loaded):
    mx, hifloat8 = aj.Recipe.preset("mxfp8").x, aj.Recipe.preset("hifloat8").x
    ties_away = dataclasses.replace(mx, rounding="ties_away")
    asymmetric = aj.Quantizer("int8", "tensor", symmetric=False)
    for formats, layer, message in [
        ((MS, CT), layer_of(hifloat8, hifloat8), "cannot hold p.*save_quantized"),
        ((MS, CT), layer_of(ties_away, mx), "cannot hold p.*ties_away"),
        ((MS, CT), layer_of(mx, mx, (N, 48)), "cannot hold p.*k = 48"),
        ((MS, CT), layer_of(None, INT4, (N, 48)), "cannot hold p.*k = 48"),
        ((MS, CT), layer_of(None, aj.Quantizer("int4", "channel"), (N, 7)), "Pad that axis"),
        ((MS, CT), layer_of(INT8, INT8, (2, N, K)), "its own entry"),
        ([MS], layer_of(asymmetric, INT8), 'Use format="compressed-tensors"'),
        ([MS], layer_of(INT8, dataclasses.replace(INT8, symmetric=False)), "cannot hold"),
        ([MS], layer_of(INT8, INT4), "cannot hold"),
        ([MS], layer_of(INT8, INT8, x_scale=1e-20, bias=np.ones(N, "f4")), "does not fit"),
        ([CT], layer_of(asymmetric, INT8, x_scale=1.0, x_zero_point=0.5), "whole numbers"),
        ([CT], loaded("ms W8A8")["p.weight"], 'quant_bias.*Use format="modelslim"'),
    ]:
        for format in formats:
            with pytest.raises(aj.AscendError, match=message):
                save_checkpoint(tmp_path / "out", {"p.weight": layer}, format=format)
    assert not (tmp_path / "out").exists()


def test_params_that_are_no_checkpoint_are_refused(tmp_path):
    layer, ones = layer_of(None, INT4), np.ones(3, np.float32)
    for more, message in [
        ({"q.kernel": layer}, 'named "P.weight"'),
        ({"q": {"weight": ones}}, "flat"),
        ({"q.weight": layer.weight}, "is a QuantizedArray"),
        ({"q.weight": np.int8([1])}, "no scale or label"),
        ({"q.weight": layer_of(None, INT4, dtype="float16")}, "one dtype"),
        ({"q.weight": layer_of(None, aj.Quantizer("int4", (1, 16)))}, "one group size"),
        ({"p.lora_a": ones}, "lies under the quantized layer p"),
        ({"p.bias": ones}, "give 16 floats"),
        ({0: ones}, "the key 0"),
    ]:
        with pytest.raises(aj.AscendError, match=message):
            save_checkpoint(tmp_path, {"p.weight": layer} | more, format=MS)
    with pytest.raises(aj.AscendError, match="format is 'gguf'"):
        save_checkpoint(tmp_path, {}, format="gguf")
    with pytest.raises(aj.AscendError, match="to_dict"):
        save_checkpoint(tmp_path, {}, format=CT, config="config.json")
    assert not os.listdir(tmp_path)


def test_a_checkpoint_is_replaced_whole_and_only_when_asked(tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    params = {"p.weight": layer_of(INT8, INT8)}
    (tmp_path / "tokenizer.json").write_text("{}")
    save_checkpoint(tmp_path, params, format=MS)
    before, replace = contents(), os.replace
    with pytest.raises(aj.AscendError, match="force=True"):
        save_checkpoint(tmp_path, params, format=CT)

    def fail_at_the_last_file(source, target):
        if source.parent.name == "new" and target.name == "config.json":
            raise OSError(28, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(aj.AscendError, match="No space"):
        patch.setattr(os, "replace", fail_at_the_last_file)
        save_checkpoint(tmp_path, params, format=CT, force=True)
    assert contents() == before
    save_checkpoint(tmp_path, params, format=CT, force=True)
    assert set(contents()) == {"config.json", "model.safetensors", "tokenizer.json"}


@pytest.mark.parametrize(
    "name",
    ["model_lora.safetensors", "model.fp16.safetensors", "quant_model_description_old.json"],
)
def test_force_removes_no_file_that_only_looks_like_a_part_of_the_checkpoint(tmp_path, name):
    params = {"p.weight": layer_of(INT8, INT8)}
    save_checkpoint(tmp_path, params, format=MS)
    (tmp_path / name).write_text("the only copy")
    with pytest.raises(aj.AscendError, match=f"{name}.*Move it"):
        save_checkpoint(tmp_path, params, format=CT, force=True)
    assert (tmp_path / name).read_text() == "the only copy"


def test_force_replaces_the_files_of_older_tools_and_of_many_shards(tmp_path):
    shards = ["model-00001-of-00002.safetensors", "model.safetensors-00002-of-00002.safetensors"]
    older = ["quant_model_description_w8a8.json", "quant_model_weight_w8a8_dynamic.safetensors"]
    for name in (*shards, *older, "model.safetensors.index.json"):
        (tmp_path / name).touch()
    save_checkpoint(tmp_path, {"p.weight": layer_of(INT8, INT8)}, format=CT, force=True)
    assert set(os.listdir(tmp_path)) == {"config.json", "model.safetensors"}


def test_force_does_not_drop_the_models_config_unless_it_is_given_another(tmp_path):
    params, path = {"p.weight": layer_of(INT8, INT8)}, tmp_path / "config.json"
    save_checkpoint(tmp_path, params, format=CT, config={"rope_theta": 5})
    with pytest.raises(aj.AscendError, match=r"'rope_theta'.*config="):
        save_checkpoint(tmp_path, params, format=MS, force=True)
    assert json.loads(path.read_text())["rope_theta"] == 5
    save_checkpoint(tmp_path, params, format=MS, config={}, force=True)
    assert json.loads(path.read_text()) == {"dtype": "bfloat16"}


FP8 = "float8_e4m3fn"
SERVED = {
    "zero points": (1e-5, [aj.Recipe(None, dataclasses.replace(INT4, symmetric=False))]),
    "mixed": (1e-5, [aj.Recipe(None, w) for w in (INT8, INT4, aj.Quantizer(FP8, (32, 32)))]),
    "mx weights": (1e-5, [aj.Recipe(None, aj.Quantizer(x, "mx")) for x in (FP8, "float4_e2m1fn")]),
    "static int8": (1e-3, [aj.Recipe(aj.Quantizer("int8", "tensor", symmetric=False), INT8)]),
    "dynamic fp8": (1e-3, [aj.Recipe(*[aj.Quantizer(FP8, "channel")] * 2)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVED)
def test_transformers_loads_the_folder_and_gives_our_logits(tmp_path, name):
    pytest.importorskip("compressed_tensors")
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    limit, recipes = SERVED[name]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(**sizes, **heads, initializer_range=0.1)
    torch.manual_seed(0)
    model, tokens = transformers.Qwen2ForCausalLM(config).eval(), torch.arange(12)[None]
    projections = {x: module for x, module in model.named_modules() if x.endswith("_proj")}
    for module in projections.values():
        if module.bias is not None:
            torch.nn.init.normal_(module.bias)
    params, floats = dict(model.state_dict()), model(tokens).logits
    for i, (path, module) in enumerate(projections.items()):
        recipe = recipes[i % len(recipes)]
        static = {"x_scale": 0.05, "x_zero_point": -3} if name == "static int8" else {}
        weight = aj.quantize(module.weight, recipe.w, axis=-1)
        layer = aj.QuantizedLinear(weight, recipe, dtype="float32", bias=module.bias, **static)
        params[f"{path}.weight"] = layer
        module.forward = lambda x, layer=layer: aj.to_torch(layer(x))
    save_checkpoint(tmp_path, params, format=CT, config=config.to_dict())
    options = {}
    if name == "zero points":  # Without this, it refuses llmcompressor's own such folders too.
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    if name == "mx weights":  # They are unpacked as bfloat16, in which they are exact.
        for module in (served.get_submodule(path) for path in projections):
            module.register_forward_pre_hook(lambda module, _: module.float() and None)
    ours = model(tokens).logits
    assert (served(tokens).logits - ours).norm() < limit * ours.norm()
    assert (floats - ours).norm() > 10 * limit * ours.norm()
