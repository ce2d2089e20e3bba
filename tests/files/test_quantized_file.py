"""`save_quantized`, `load_quantized`, and QuantizedArrays in `jax.export`."""

import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import ascendjax as aj
from ascendjax.files import load_quantized, read_tensor, save_quantized

QUANTIZERS = [
    aj.Quantizer("int8", "channel", symmetric=False),
    aj.Quantizer("int4", (1, 4), symmetric=False, rounding="floor"),
    aj.Quantizer("float8_e4m3fn", (2, 8), min_scale=0.1),
    aj.Quantizer("float8_e5m2", "mx", scale_rule="ceil"),
    aj.Quantizer("hifloat8", "tensor", dst_type_max=15),
    aj.Quantizer("float4_e2m1fn", "mx"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "model.safetensors"


def assert_same_tree(actual, expected):
    def facts(x):
        return x.dtype, x.shape, np.asarray(x).tobytes()

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert [*map(facts, jax.tree.leaves(actual))] == [*map(facts, jax.tree.leaves(expected))]


def with_every_code(quantizer, shape, rng):
    """A QuantizedArray of arbitrary bits, NaNs included, which needs no compilation."""
    template = jax.eval_shape(lambda x: aj.quantize(x, quantizer, axis=0), np.zeros(shape, "f4"))

    def fill(leaf):
        end = 16 if leaf.dtype.name in ("int4", "float4_e2m1fn") else 256
        data = np.resize(rng.permutation(end).astype(np.uint8), leaf.size * leaf.dtype.itemsize)
        return data.view(leaf.dtype).reshape(leaf.shape)

    return jax.tree.map(fill, template)


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda quantizer: quantizer.format)
def test_every_format_bit_for_bit(path, rng, quantizer):
    tree = {"even": with_every_code(quantizer, (40, 8), rng)}
    tree["odd"] = jax.device_put(with_every_code(quantizer, (67, 5), rng))
    save_quantized(path, tree)
    loaded = load_quantized(path)
    assert_same_tree(loaded, tree)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded))


def test_other_tools_read_the_file(path):
    codes = np.array([[1, -1, 7, -8]], ml_dtypes.int4)
    save_quantized(path, {"a": {"codes": codes}, "b": np.float32([[1, 2], [3, 4]]).T})
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["ascendjax.version"] == "1"
        assert file.get_tensor("a/codes").tolist() == [[0xF1, 0x87]]
    assert read_tensor(path, name="b").tolist() == [[1, 3], [2, 4]]


def test_awkward_keys_and_arrays(path):
    keys = ["", "a/b", "a.b", "__metadata__", "array", "权重\n\0", "\ud800", "?", "0"]
    tree = {key: np.int16(number) for number, key in enumerate(keys)}
    tree["a"] = {"b": np.zeros((0, 3), ml_dtypes.bfloat16), "empty": {}, "none": None}
    tree["layers"] = {0: [np.bool_(True), (np.int64([2**60 + 1]), np.float64(0.1))], 1: ()}
    tree["nibbles"] = [np.ones(shape, ml_dtypes.int4) for shape in ((), (0,), (3, 0), (0, 3))]
    save_quantized(path, tree)
    assert_same_tree(load_quantized(path), tree)
    assert list(load_quantized(path)) == list(tree)


def test_a_square_weight_with_the_default_axis_stays_in_doubt(path):
    x = np.ones((4, 4), np.float32)
    save_quantized(
        path, aj.QuantizedArray.from_codes(np.int8(x), 1, aj.Quantizer("int8", "tensor"))
    )
    with pytest.raises(aj.AscendError, match="k is unclear"):
        aj.quant_matmul(x, load_quantized(path))


def nested(depth):
    return np.int8(1) if depth == 0 else {"x": nested(depth - 1)}


def test_a_refused_or_failed_save_keeps_the_old_file(path, monkeypatch):
    save_quantized(path, nested(64))
    loop = {}
    loop["again"] = loop
    for tree, message in [
        (nested(65), "over 64 deep"),
        (loop, "contains itself"),
        ({"a": {"b": "text"}}, r"tree\['a'\]\['b'\] is a str"),
        ({1.5: None}, "strings or integers"),
        ({"z": np.ones(2, complex)}, "not a known type"),
    ]:
        with pytest.raises(aj.AscendError, match=message):
            save_quantized(path, tree)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(aj.AscendError, match="No space"):
        save_quantized(path, {})
    assert list(path.parent.iterdir()) == [path]
    assert_same_tree(load_quantized(path), nested(64))


def test_only_our_own_files_are_replaced_unasked(tmp_path):
    path, tree = tmp_path / "model.safetensors", {"w": np.int8([1])}
    checkpoint = safetensors.numpy.save({"w": np.float32([2])}, {"format": "pt"})
    for theirs in (checkpoint, b"notes"):
        path.write_bytes(theirs)
        with pytest.raises(aj.AscendError, match=r"did not write it.*force=True"):
            save_quantized(path, tree)
        assert path.read_bytes() == theirs
    save_quantized(path, {}, force=True)
    released = Path(__file__).parents[1] / "released" / "quantized_v1.safetensors"
    for ours in (path.read_bytes(), released.read_bytes()[:-9], b""):
        path.write_bytes(ours)
        save_quantized(path, tree)
        assert_same_tree(load_quantized(path), tree)
    path.chmod(0o444)
    with pytest.raises(aj.AscendError, match="read-only"):
        save_quantized(path, {})


@pytest.mark.parametrize("load", [lambda path: load_quantized(path)["w"], read_tensor])
def test_a_load_during_a_save_gets_the_old_file_whole(path, monkeypatch, load):
    save_quantized(path, {"w": np.int8([1, 2])})
    safe_open = safetensors.safe_open

    def save_and_open(*args):
        save_quantized(path, {"other": np.int8([7, 8, 9])})
        return safe_open(*args)

    monkeypatch.setattr(safetensors, "safe_open", save_and_open)
    assert load(path).tolist() == [1, 2]


@pytest.mark.thorough
def test_any_cut_or_changed_byte_is_refused(path, rng):
    save_quantized(path, {"w": with_every_code(QUANTIZERS[1], (4, 2), rng)})
    whole = path.read_bytes()
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place])
        with pytest.raises(aj.AscendError, match="damaged"):
            load_quantized(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(aj.AscendError, match=path.name):
            load_quantized(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"ascendjax.version": "3"}, "version is '3'.*upgrade"),
        ({"format": "pt"}, "did not write"),
        ({"ascendjax.version": "1", "ascendjax.tree": "[" * 100_000}, "damaged"),
        (
            {
                "ascendjax.version": "1",
                "ascendjax.tree": '{"kind": "list", "items": [' * 65 + "]}" * 65,
            },
            "nested over 64",
        ),
    ],
)
def test_other_files_are_refused(tmp_path, metadata, message):
    header = json.dumps({"__metadata__": metadata}).encode()
    (tmp_path / "f").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(aj.AscendError, match=message):
        load_quantized(tmp_path / "f")


def test_a_file_of_version_1_opens():
    tree = load_quantized(Path(__file__).parents[1] / "released" / "quantized_v1.safetensors")
    w, x = tree["layers"][0]["w"], tree["x"]
    assert (w.quantizer, w.axis) == (aj.Quantizer("int4", "channel", symmetric=False), -2)
    assert w.dequantize().tolist() == [[-4.5, 0], [3, 6], [0, -2]]
    assert (x.quantizer, x.axis) == (aj.Quantizer("float4_e2m1fn", "mx"), -1)
    assert x.dequantize().tolist() == [[1, -12, 3]]
    assert tree["layers"][0]["b"].dtype == ml_dtypes.bfloat16
    assert tree["layers"][0]["b"].tolist() == [0.25, -3]


def static_layer():
    """The layer in tests/released/quantized_v2.safetensors."""
    int8 = aj.Quantizer("int8", "channel")
    return aj.QuantizedLinear(
        aj.QuantizedArray.from_codes(np.int8([[1, 2, 3], [-128, 0, 5]]), [0.5, 2.0], int8),
        aj.Recipe(aj.Quantizer("int8", "tensor", symmetric=False), int8),
        dtype="bfloat16",
        bias=np.array([1, -2], ml_dtypes.bfloat16),
        x_scale=0.25,
        x_zero_point=3,
        deq_scale=np.float32([0.125, 0.5]),
        quant_bias=np.int32([-10, 365]),
        also_dynamic=True,
    )


def test_layers_are_kept_and_only_they_need_version_2(path):
    stack = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), static_layer())
    for tree, version in (([static_layer(), stack], "2"), ({'"kind": "linear"': None}, "1")):
        save_quantized(path, tree)
        assert_same_tree(load_quantized(path), tree)
        with safetensors.safe_open(path, "numpy") as file:
            assert file.metadata()["ascendjax.version"] == version


def test_a_file_of_version_2_opens():
    tree = load_quantized(Path(__file__).parents[1] / "released" / "quantized_v2.safetensors")
    assert_same_tree(tree, {"layer": static_layer()})
    assert tree["layer"](np.float32([1, 0, -1])).tolist() == [0, -268]


@pytest.mark.parametrize("quantizer", QUANTIZERS[1::2], ids=lambda quantizer: quantizer.format)
def test_arguments_and_results_survive_serialization(quantizer, rng):
    pytest.importorskip("flatbuffers")
    q = with_every_code(quantizer, (40, 8), rng)
    function = jax.jit(lambda q: (q, q.dequantize()))
    restored = jax.export.deserialize(jax.export.export(function)(q).serialize())
    same, values = restored.call(q)
    assert jax.tree.structure(same) == jax.tree.structure(q)
    np.testing.assert_array_equal(values, function(q)[1])


def test_a_module_is_refused_with_a_way_to_its_weights(tmp_path):
    with pytest.raises(aj.AscendError, match=r"tree\['f'\] is a function; pass its weights"):
        aj.files.save_quantized(tmp_path / "model.safetensors", {"f": lambda x: x})
