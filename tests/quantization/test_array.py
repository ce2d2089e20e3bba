import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import ascendjax as aj
from ascendjax import QuantizedArray, Quantizer
from tests.oracles.numbers import DTYPES, assert_same, raw

E4M3 = "float8_e4m3fn"
MX, BLOCK = Quantizer(E4M3, "mx"), Quantizer(E4M3, (128, 128))


def ones(*shape):
    return np.ones(shape, DTYPES[E4M3])


def test_from_codes_pairs_a_checkpoints_mx_scales_on_either_axis():
    scale = np.uint8([[127, 128, 129], [130, 131, 132]])
    expected = (2.0 ** (scale - 127)).repeat(32, 1)[:, :70].astype(np.float32)
    q = QuantizedArray.from_codes(raw(ones(2, 70)), scale, MX)
    assert raw(q.scale).tolist() == [[[127, 128], [129, 0]], [[130, 131], [132, 0]]]
    assert_same(q.dequantize(), expected)
    q = QuantizedArray.from_codes(ones(70, 2), scale.T, MX, axis=0)
    assert raw(q.scale).tolist() == [[[127, 128], [130, 131]], [[129, 0], [132, 0]]]
    assert_same(QuantizedArray.from_codes(q.codes, q.scale, MX, axis=0).dequantize(), expected.T)


def test_a_ragged_block_is_not_guessed_from_shapes():
    q = QuantizedArray.from_codes(ones(1, 192), np.float32([[1, 2]]), BLOCK)
    assert q.dequantize().sum() == 128 + 2 * 64


def test_dequantize_is_differentiable_in_a_float_scale():
    def total(scale):
        return QuantizedArray.from_codes(ones(1, 192), scale, BLOCK).dequantize().sum()

    assert jax.grad(total)(jnp.ones((1, 2))).tolist() == [[128, 64]]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("granularity", "k", "axis"),
    [
        ("tensor", 36, 0),
        ("channel", 36, 1),
        ("mx", 384, 0),
        ("mx", 64, 1),
        ((2, 16), 128, 0),
        ((2, 128), 256, 1),
    ],
)
def test_split_k_changes_no_value(rng, granularity, k, axis):
    x = rng.normal(size=(5, k)) * 2.0 ** (np.arange(k) // 32)
    q = aj.quantize(x if axis else x.T, Quantizer(E4M3, granularity), axis=axis)
    expected = np.stack(np.split(np.asarray(q.dequantize()), 4, axis))
    assert_same(aj.split_k(q, 4, axis=axis).dequantize(), expected)
    assert_same(aj.split_k(q, 4).dequantize(), expected)
    assert_same(aj.split_k(q.dequantize(), 4, axis=axis), expected)


@pytest.mark.thorough
def test_shards_smaller_than_a_block_share_its_scale():
    x1 = QuantizedArray.from_codes(ones(4, 256), np.ones((1, 2)), BLOCK)
    x2 = QuantizedArray.from_codes(ones(256, 1), np.float32([[1], [2]]), BLOCK, axis=0)
    assert aj.split_k(x2, 4).scale.ravel().tolist() == [1, 1, 2, 2]
    assert aj.simulate(aj.split_k(x1, 4), aj.split_k(x2, 4)).ravel().tolist() == [384] * 4


@pytest.mark.thorough
def test_a_shard_that_starts_inside_a_block_is_refused_though_its_shapes_fit():
    x1 = QuantizedArray.from_codes(ones(2, 10944), np.ones((1, 86)), BLOCK)
    x2 = QuantizedArray.from_codes(ones(10944, 2), np.ones((86, 1)), BLOCK, axis=0)
    sharded = jax.shard_map(
        lambda a, b: aj.matmul_reduce_scatter(a, b, axis_name="r"),
        mesh=Mesh(jax.devices()[:2], ("r",)),
        in_specs=(PartitionSpec(None, "r"), PartitionSpec("r")),
        out_specs=PartitionSpec("r"),
    )
    for call in (lambda: sharded(x1, x2), lambda: aj.split_k(x1, 2)):
        with pytest.raises(aj.AscendError, match="starts inside a block"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QuantizedArray.from_codes(ones(4, 192), np.ones((1, 1)), BLOCK), r"\(1, 2\)"),
        (
            lambda: QuantizedArray.from_codes(ones(4, 96), np.ones((4, 1, 2), np.uint8), MX),
            r"\(4, 2, 2\)",
        ),
        (lambda: QuantizedArray.from_codes(ones(4, 96), np.ones((4, 3)), MX), "uint8"),
        (lambda: QuantizedArray.from_codes(ones(4, 96), np.ones((1, 1), int), BLOCK), "float32"),
        (
            lambda: QuantizedArray.from_codes(np.ones((4, 96)), np.ones((1, 1)), BLOCK),
            "use quantize",
        ),
        (
            lambda: QuantizedArray.from_codes(
                np.uint8([0x21]), np.uint8([127]), Quantizer("e2m1", "mx")
            ),
            "unpack_fp4",
        ),
        (lambda: aj.split_k(np.ones((4, 10)), 4), "to 12"),
        (lambda: aj.split_k(np.ones((4, 10)), 0), "ranks"),
        (lambda: aj.split_k(aj.quantize(np.ones((4, 64)), MX), 2, axis=0), "contracted axis 1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(aj.AscendError, match=message):
        call()


@pytest.mark.thorough
def test_a_shard_of_columns_that_starts_inside_a_block_is_refused():
    def run(n):
        w = QuantizedArray.from_codes(ones(8, n), np.float32([[1, 2, 3, 4]]), BLOCK, axis=0)
        mesh, spec = Mesh(jax.devices()[:2], ("r",)), PartitionSpec(None, "r")
        return jax.shard_map(QuantizedArray.dequantize, mesh=mesh, in_specs=spec, out_specs=spec)(w)

    assert run(512)[0, ::128].tolist() == [1, 2, 3, 4]
    with pytest.raises(aj.AscendError, match="starts inside a block"):
        run(448)
