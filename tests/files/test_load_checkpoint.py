"""`load_checkpoint` on folders that are built here, and what it refuses."""

import json

import numpy as np
import pytest

import ascendjax as aj
from ascendjax.files import load_checkpoint, read_tensor
from tests.checkpoint_folders import BF16, DESCRIPTION, KINDS, K, N, files_of, write_folder
from tests.selection import quick_cases

QUICK = ("ms W8A8", "ms W4A16 groups", "ms W4A8_MXFP", "ct W4A16", "ds e8m0")
INT8, FP8, MXFP8 = (aj.Recipe.preset(name).x for name in ("int8", "fp8", "mxfp8"))
STATIC = aj.Quantizer("int8", "tensor", symmetric=False)
INPUTS = {
    **dict.fromkeys(["ms W8A8", "ms W8A8_MIX", "ct W8A8 static"], STATIC),
    **dict.fromkeys(["ms W8A8_DYNAMIC", "ms W4A8", "ct W8A8", "ct W4A8"], INT8),
    **dict.fromkeys(["ms MXFP8", "ms W4A8_MXFP", "ct MXFP8"], MXFP8),
    **dict.fromkeys(["ds float", "ds e8m0"], aj.Quantizer(FP8.format, (1, 48))),
    "ms MXFP4": aj.Recipe.preset("mxfp4").x,
    "ms FP8": aj.Quantizer(FP8.format, "channel"),
    "ct FP8 static": FP8,
    "ct FP8 block": aj.Quantizer(FP8.format, (1, 32)),
}


@pytest.mark.parametrize("kind", quick_cases(KINDS, *QUICK))
def test_sharded_experts_have_their_weights(tmp_path, rng, kind):
    layers = {f"mlp.experts.{i}.up_proj": KINDS[kind](rng) for i in (1, 10)}
    params = load_checkpoint(write_folder(tmp_path, *files_of(layers), shards=3))
    names = {"norm.weight"}
    for name, made in layers.items():
        layer = params[f"{name}.weight"]
        np.testing.assert_array_equal(layer.dequantize(), made.weight)
        assert (layer.recipe.x, layer.dtype) == (INPUTS.get(kind), BF16)
        names.add(f"{name}.weight")
        if "bias" in made.tensors:
            names.add(f"{name}.bias")
            assert params[f"{name}.bias"].dtype == BF16
            assert params[f"{name}.bias"].tolist() == made.tensors["bias"].tolist()
    assert set(params) == names


@pytest.mark.parametrize("kind", ["ms W8A8", "ct W8A8 static"])
def test_a_static_layer_follows_the_integer_formula(tmp_path, rng, kind):
    made = KINDS[kind](rng)
    layer = load_checkpoint(write_folder(tmp_path, *files_of({"p": made})))["p.weight"]
    x, own = rng.normal(0, 12, (3, K)).astype(np.float32), made.tensors
    codes = np.clip(np.rint(x / 0.25 - 3), -128, 127)
    expected = (codes + 3) / 4 @ made.weight.T
    if "quant_bias" in own:
        expected = (codes @ own["weight"].T + own["quant_bias"]) * own["deq_scale"]
    np.testing.assert_array_equal(layer(x), expected.astype(np.float32))


@pytest.mark.parametrize("groups", [1, 4])
def test_the_oldest_int4_has_one_code_in_a_byte(tmp_path, rng, groups):
    codes, ones = rng.integers(-8, 8, (N, K), np.int8), np.ones((N, groups), np.float32)
    own = {"weight": codes, "weight_scale": ones / 2, "weight_offset": ones}
    tensors, documents = files_of({"p": ("W4A16", own, None)})
    del documents[DESCRIPTION]["version"], documents["config.json"]
    write_folder(tmp_path, tensors, documents)
    with pytest.raises(aj.AscendError, match=r"no config\.json .* Pass dtype"):
        load_checkpoint(tmp_path)
    params = load_checkpoint(tmp_path, dtype="float16")
    np.testing.assert_array_equal(params["p.weight"].dequantize(), (codes - 1) / 2)
    assert params["p.weight"].dtype == params["norm.weight"].dtype == np.float16


def test_power_of_two_scales_for_activations_are_refused(tmp_path, rng):
    tensors, documents = files_of({"p": KINDS["ds e8m0"](rng)})
    documents["config.json"]["quantization_config"]["scale_fmt"] = "ue8m0"
    with pytest.raises(aj.AscendError, match=r"scale_fmt is 'ue8m0'.* powers of two"):
        load_checkpoint(write_folder(tmp_path, tensors, documents))


def test_a_name_comes_before_a_pattern_and_that_before_the_class(tmp_path, rng):
    kinds = {"a.up": "ct W8A16", "a.down": "ct W4A16", "b.down": "ct W8A8"}
    layers = {name: KINDS[kind](rng) for name, kind in kinds.items()}
    tensors, documents = files_of(layers)
    groups = documents["config.json"]["quantization_config"]["config_groups"]
    groups["group_0"]["targets"], groups["group_1"]["targets"] = ["Linear"], ["re:.*down$"]
    params = load_checkpoint(write_folder(tmp_path, tensors, documents))
    for name, made in layers.items():
        np.testing.assert_array_equal(params[f"{name}.weight"].dequantize(), made.weight)


def test_plain_floats_keep_their_dtypes_unless_one_is_given(tmp_path):
    tensors = {"a.weight": np.float32([[1.5, 1e6]]), "steps": np.int64([2**40])}
    write_folder(tmp_path, tensors, {}, shards=2)
    params = load_checkpoint(tmp_path)
    assert {x: (params[x].dtype, params[x].tolist()) for x in params} == {
        x: (tensors[x].dtype, tensors[x].tolist()) for x in tensors
    }
    assert load_checkpoint(tmp_path, dtype=BF16)["a.weight"].dtype == BF16
    with pytest.raises(aj.AscendError, match=r"a\.weight has values that overflow float16"):
        load_checkpoint(tmp_path, dtype="float16")
    with pytest.raises(aj.AscendError, match="dtype is 'int8'"):
        load_checkpoint(tmp_path, dtype="int8")


ONES = np.ones(K, np.float32)
GROUP = "config_groups/group_0/"
# A kind, the tensors to set (None removes one), the settings to set, and the message.
REFUSALS = [
    ("ms W8A8", {}, {"p.weight": "W4A4_FLATQUANT_DYNAMIC"}, "label 'W4A4_FLATQUANT_DYNAMIC'"),
    ("ms W8A8", {}, {"p.weight": None}, r"p\.weight has no label"),
    ("ms W8A8", {}, {"p.weight": "FLOAT"}, r"p\.input_scale is not part"),
    ("ms W8A8", {}, {"version": "2.0.0"}, "version '2.0.0'"),
    ("ms W8A8", {}, {"optional": {"quarot": {"rotation_map": {}}}}, "optional = .*quarot"),
    ("ms W8A8", {}, {"kv_quant_type": "C8"}, "kv_quant_type = 'C8'"),
    ("ms W8A8", {}, {"q.weight": "W8A8"}, r"lists q\.weight, which no file holds"),
    ("ms W8A8", {"p.left_trans": ONES}, {"p.left_trans": "FLOAT"}, r"p\.left_trans is not part"),
    ("ms W8A8", {"p.a.b": ONES}, {"p.a.b": "FLOAT"}, r"p\.a\.b is not part"),
    ("ms W8A8", {"q.div.mul_scale": ONES}, {"q.div.mul_scale": "FLOAT"}, "mul_scale is not part"),
    ("ms W8A8", {"p.quant_bias": None}, {"p.quant_bias": None}, r"p\.quant_bias is missing"),
    ("ms W8A8", {"p.input_scale": ONES}, {}, r"p\.input_scale is float32 \(64,\).* \(1,\)"),
    ("ms W8A8", {"p.input_scale": np.float32([0])}, {}, "p: x_scale is not above 0"),
    ("ms W8A8", {"p.deq_scale": np.full(N, 1 << 46)}, {}, "bits set above"),
    ("ms W8A8", {"p.weight": np.ones((2, N, K), np.int8)}, {}, "one matrix"),
    ("ms W8A8_DYNAMIC", {"p.weight_offset": np.ones((N, 1), "f4")}, {}, "not all zeros"),
    ("ms W4A8", {"p.scale_bias": np.ones((N, 1), "f4")}, {}, "not 8 times"),
    ("ms W4A16", {}, {"version": None}, r"outside \[-8, 7\]"),
    ("ms W4A16 groups", {}, {"group_size": 16}, "2 scales for k = 64.* 16"),
    ("ct W4A16", {"p.weight_g_idx": ONES}, {}, "weight_g_idx is not part"),
    ("ct W4A16", {"attention.k_scale": ONES}, {}, "k_scale is not part"),
    ("ct W4A16", {"p.weight_shape": np.int64([N, K - 1])}, {}, "not the shape"),
    ("ct W4A16", {"p.weight_zero_point": None}, {}, "weight_zero_point is missing"),
    ("ct W4A16", {}, {GROUP + "weights/symmetric": True}, "weight_zero_point is int32"),
    ("ct W4A16", {}, {GROUP + "weights/actorder": "group"}, "actorder is 'group'"),
    ("ct W4A16", {}, {GROUP + "weights/num_bits": 3}, "3 bits"),
    ("ct W4A16", {}, {GROUP + "weights/strategy": "tensor_group"}, "'tensor_group'"),
    ("ct W4A16", {}, {GROUP + "format": "nvfp4-pack-quantized"}, "nvfp4"),
    ("ct W4A16", {}, {GROUP + "format": "float-quantized"}, "does not hold"),
    ("ct W4A16", {}, {GROUP + "output_activations": {"num_bits": 8}}, "quantizes outputs"),
    ("ct W4A16", {}, {GROUP + "targets": ["q"]}, "no target"),
    ("ct W4A16", {}, {GROUP + "targets": ["Embedding"]}, "Embedding"),
    ("ct W4A16", {}, {GROUP + "targets": ["re:("]}, "wrong type"),
    ("ct W4A16", {}, {"config_groups": None}, "lacks an entry"),
    ("ct W4A16", {}, {"ignore": ["re:p"]}, "ignores it"),
    ("ct W4A16", {}, {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
    ("ct W4A16", {}, {"transform_config": {"config_groups": {}}}, "transform_config"),
    ("ct W4A16", {}, {"quant_method": "awq"}, "quant_method is 'awq'"),
    ("ct W8A8", {"p.weight_scale": None}, {}, r"p\.weight is int8, but no scale"),
    ("ct W8A8", {"q.qweight": np.ones((8, N), "i4")}, {}, "qweight is packed by GPTQ or AWQ"),
    ("ct W8A8", {}, {GROUP + "input_activations/dynamic": "local"}, "dynamic is 'local'"),
    ("ds float", {}, {"activation_scheme": "static"}, "activation_scheme is 'static'"),
    ("ds float", {}, {"weight_block_size": None}, "no weight_block_size"),
    ("ds float", {}, {"weight_block_size": [4, 4]}, r"weight_scale_inv is float32 \(2, 2\)"),
]


@pytest.mark.parametrize(("kind", "new_tensors", "settings", "message"), REFUSALS)
def test_anything_else_is_refused_by_name(tmp_path, rng, kind, new_tensors, settings, message):
    tensors, documents = files_of({"p": KINDS[kind](rng)})
    for path, value in settings.items():
        node = documents.get(DESCRIPTION) or documents["config.json"]["quantization_config"]
        *parents, key = path.split("/")
        for parent in parents:
            node = node[parent]
        node[key] = value
        if value is None:
            del node[key]
    tensors = {name: x for name, x in (tensors | new_tensors).items() if x is not None}
    with pytest.raises(aj.AscendError, match=message):
        load_checkpoint(write_folder(tmp_path, tensors, documents))


INDEX, FIRST = "model.safetensors.index.json", "model-00001-of-00002.safetensors"


def set_shard(folder, name, shard):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][name] = shard
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / FIRST).unlink(), f"{FIRST}', which is not in its folder"),
        (lambda f: (f / INDEX).unlink(), "2 files"),
        (lambda f: [(f / x).unlink() for x in (FIRST, INDEX)], "one of several shards"),
        (lambda f: [x.unlink() for x in f.glob("model*")], "no file model"),
        (lambda f: (f / FIRST).write_bytes((f / FIRST).read_bytes()[:-1]), f"{FIRST}.*cut short"),
        (lambda f: (f / "model.safetensors").touch(), r"does not list model\.safetensors"),
        (lambda f: (f / "config.json").write_text("{"), r"config\.json is not valid JSON"),
        (lambda f: (f / "config.json").unlink(), "no scale or label"),
        (lambda f: set_shard(f, "x", f"../{f.name}/{FIRST}"), "outside its folder"),
        (lambda f: set_shard(f, "x", str(f / FIRST)), "outside its folder"),
        (lambda f: set_shard(f, "x", FIRST), "has no such tensor"),
        (lambda f: set_shard(f, "p.weight", FIRST), "does not list|does not put there"),
        (lambda f: f.rename(f.with_name("moved")), "no such folder"),
    ],
)
def test_an_incomplete_folder_is_refused(tmp_path, rng, damage, message):
    folder = write_folder(tmp_path / "f", *files_of({"p": KINDS["ct W8A8"](rng)}), shards=2)
    damage(folder)
    with pytest.raises(aj.AscendError, match=message):
        load_checkpoint(folder)


def test_read_tensor_does_not_take_unsigned_packing_for_int4(tmp_path):
    words = np.uint32([[0xFCBA9870]]).view(np.int32)
    for name in ("p.weight_packed", "p.weight_zero_point", "p.qweight"):
        path = write_folder(tmp_path, {name: words}, {}) / "model.safetensors"
        assert read_tensor(path) == words
        for given in (name, None):
            with pytest.raises(aj.AscendError, match="load_checkpoint"):
                read_tensor(path, name=given, layout="packed_int4")
