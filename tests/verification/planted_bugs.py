"""Bugs of every family, on every operator, each with the finding that must come first."""

import numpy as np

from tests.verification.plain_kernel import BF16, F32, RANKS, K, M, N, call

SCATTER, REDUCE, GATHER = "matmul_reduce_scatter", "matmul_all_reduce", "all_gather_matmul"
GROUPED, MATMUL = "grouped_matmul", "matmul"
F16, SHARE = np.float16, M // RANKS
_ = np.s_


def put(index, value):
    """Changes part of an array: to a value, or to a function of the whole array."""

    def change(x):
        x = x.copy()
        x[index] = value(x.copy())[index] if callable(value) else value
        return x

    return change


def roll(by, axis):
    return lambda x: np.roll(x, by, axis)


def pick(index, axis):
    return lambda x: x.take(index(np.arange(x.shape[axis])), axis)


def first(axis):
    return pick(lambda i: 0 * i, axis)


def nz(x):
    *batch, rows, _columns = x.shape
    return x.reshape(*batch, rows, -1, 32 // x.itemsize).swapaxes(-2, -3).reshape(x.shape)


def truncated(y):
    return (y.astype(F32).view(np.int32) & -(2**16)).view(F32)


def inputs(**changes):
    return lambda c: c.but(**changes).run()


def result(*changes):
    def run(c):
        y = c.run()
        for change in changes:
            y = change(y)
        return y

    return run


def partials(change):
    return lambda c: c.run(change(c.partials()))


def only_in(index, bug):
    return lambda c: put(index, lambda _: bug(c))(c.run())


def then(bug, change):
    return lambda c: change(bug(c))


def left_to_right(c):
    total = (c.x1.astype(float) @ c.x2.astype(float)).astype(F32)
    return c.run(total * c.x1_scale * c.x2_scale)


def narrow_accumulator(c):
    (a, b), total = c.factors(), 0
    for start in range(0, K, 32):
        total = c.cast(total + a[:, :, start : start + 32] @ b[:, start : start + 32])
    return c.run(total)


def own_partial(c):
    return np.concatenate([x[d * SHARE : (d + 1) * SHARE] for d, x in enumerate(c.partials())])


def short_ring(c):
    y = c.partials()
    for d in range(RANKS):
        y[(d + 1) % RANKS, d * SHARE : (d + 1) * SHARE] = 0
    return c.run(y)


def scaled_after_the_sum(c):
    total = (c.x1 * c.x1_scale.astype(float) @ c.x2).sum(axis=0)
    return total * np.repeat(c.x2_scale[:, 0], SHARE, axis=0)


def with_pitch(pitch):
    def change(x):
        flat = np.arange(x.shape[1])[:, None] * pitch + np.arange(x.shape[2])
        return x.reshape(len(x), -1)[:, flat % x[0].size]

    return change


def shuffled(axis):
    return pick(np.random.default_rng(1).permutation, axis)


def stripes(y):
    y[np.arange(len(y)) // 4 % 4 == 1] = 0
    return y


def diagonal_tiles(y):
    y[(np.arange(len(y))[:, None] // 16 + np.arange(N) // 16) % 3 == 0] = np.nan
    return y


def swap_tiles(y):
    y[:16, :32], y[32:48, 64:] = y[32:48, 64:].copy(), y[:16, :32].copy()
    return y


def carried(c):
    return c.run(c.but(bias=None).exact().reshape(-1, M, 3, 32).cumsum(axis=2).reshape(-1, M, N))


def carried_between_experts(y):
    y[51:] += y[20:33]
    return y


def scale_on_the_running_sum(c):
    return c.but(x2_scale=lambda s: s[:, ::-1].cumprod(axis=1)[:, ::-1]).run()


def narrow_groups(c):
    index = np.minimum(np.arange(K // 32), K // 64 - 1)
    return c.but(x2_scale=c.x2_scale[:, index], x2_offset=c.x2_offset[:, index]).run()


def scale_product_in_float16(c):
    total = (c.x1.astype(float) @ c.x2.astype(float)).astype(F32)
    return c.run(total * (c.x1_scale * c.x2_scale).astype(F16))


def stochastic(c):
    y = c.exact()[0].astype(F32)
    noise = np.random.default_rng(1).integers(0, 2**16, y.shape, np.int32)
    return truncated((y.view(np.int32) + noise).view(F32))


def unmasked_padding(c):
    x1, x2 = (np.append(x, np.zeros(8 * N, x.dtype)) for x in (c.x1, c.x2))
    k = np.arange(48)
    rows = np.arange(M)[:, None] * 40 + k
    columns = (np.arange(RANKS)[:, None, None] * 40 + k[:, None]) * N + np.arange(N)
    return c.but(x1=x1[rows][None], x2=x2[columns]).run()


def peers_at_shard_0(c):
    y = c.partials()
    sent = np.tile(y[:, :SHARE], (1, RANKS, 1))
    is_own = np.arange(RANKS)[:, None, None] == np.arange(M)[:, None] // SHARE
    return c.run(np.where(is_own, y, sent))


def own_token_scales(c):
    results = (c.but(x1_scale=c.x1_scale[[r] * RANKS]).partials()[r] for r in range(RANKS))
    return np.concatenate(list(results))


@np.errstate(over="ignore")
def through_float16(c):
    total = (c.x1.astype(float) @ c.x2.astype(float)).astype(F16).astype(F32)
    return c.run(total * c.x2_scale * c.x1_scale)


def unscaled_head(c):
    head = c.but(x2=put(_[:, 128:], 0), x2_scale=np.ones_like, bias=None)
    return c.run(head.exact() + c.but(x2=put(_[:, :128], 0)).exact())


PLAIN, BIASED = call(SCATTER, "plain"), call(SCATTER, "plain", "bias")
INT8, BLOCK, MX = (call(SCATTER, scheme) for scheme in ("int8", "block", "mx"))
ONE, ONE_INT8 = call(MATMUL, "plain", "bias"), call(MATMUL, "int8", "bias")
SQUARE = call(MATMUL, "plain", dtype=F16, shape=(M, N, N))
WEIGHTS, INT32 = call(MATMUL, "weights"), call(MATMUL, "int8", dtype=np.int32)
EXPERTS, GATHERED = call(GROUPED, "int8", "bias"), call(GATHER, "int8")
RESIDUAL, BATCH = call(REDUCE, "plain", "bias", "residual"), call(MATMUL, "plain", "batch")
DROPPED = partials(put(2, 0))

BUGS = {
    "output transposed": (
        PLAIN,
        result(lambda y: y.T.reshape(y.shape)),
        "output_layout",
        "the output is written transposed",
    ),
    "output in NZ": (ONE, result(lambda y: nz(y.astype(BF16))), "output_layout", "FRACTAL_NZ"),
    "shards in NZ": (
        INT8,
        result(lambda y: nz(y.astype(BF16).reshape(RANKS, -1, N))),
        "output_layout",
        "each rank's result is written in FRACTAL_NZ",
    ),
    "experts' output transposed": (
        EXPERTS,
        result(lambda y: y.T.reshape(y.shape)),
        "output_layout",
        "transposed",
    ),
    "output tile by tile": (
        ONE,
        result(lambda y: y.reshape(4, 16, 3, 32).swapaxes(1, 2).reshape(M, N)),
        "output_layout",
        "tiles of 16 x 32",
    ),
    "output starts late": (ONE, result(roll(5, None)), "output_layout", "5 elements too late"),
    "rows rotated": (ONE, result(roll(3, 0)), "output_layout", "row i - 3"),
    "columns swapped": (INT32, result(pick(lambda j: j ^ 1, 1)), "output_layout", "column j ^ 1"),
    "two tiles swapped": (PLAIN, result(swap_tiles), "output_layout", "belong"),
    "a stale output tile": (
        ONE,
        result(put(_[16:32, 64:], roll(32, 1))),
        "output_layout",
        "in output rows 16 to 31",
    ),
    "gathered in another order": (
        GATHERED,
        inputs(x1=roll(1, 0), x1_scale=roll(1, 0)),
        "shard_order",
        "[3, 0, 1, 2]",
    ),
    "NZ weight read as plain": (
        INT8,
        inputs(x2=nz),
        "operand_layout",
        "x2 is stored in FRACTAL_NZ",
    ),
    "square weight transposed": (
        SQUARE,
        inputs(x2=lambda x: x.swapaxes(1, 2)),
        "operand_layout",
        "x2 is read transposed",
    ),
    "one rank's weight in NZ": (PLAIN, inputs(x2=put(1, nz)), "operand_layout", "on rank 1, x2", 1),
    "x1 with a wrong stride": (
        INT8,
        inputs(x1=with_pitch(K + 16)),
        "operand_layout",
        "row stride of 272",
    ),
    "x2 one k off": (ONE, inputs(x2=roll(-1, 1)), "operand_layout", "i + 1"),
    "a stale tile of x2": (
        PLAIN,
        inputs(x2=put(_[3, 128:192], roll(64, 1))),
        "operand_layout",
        "k indices 128 to 191",
        3,
    ),
    "one rank's rows shifted": (
        INT8,
        inputs(x1=put(1, roll(1, 1))),
        "operand_layout",
        "row i - 1",
        1,
    ),
    "experts read x1 from the top": (
        EXPERTS,
        inputs(x1=pick(lambda i: np.r_[:20, :31, :13], 1)),
        "operand_layout",
        "from row 0 for each expert",
    ),
    "accumulator never cleared": (INT32, carried, "output_layout", "all earlier tiles"),
    "accumulator never cleared, in blocks": (BLOCK, carried, "output_layout", "tile of 32 columns"),
    "carried between experts": (
        EXPERTS,
        result(carried_between_experts),
        "output_layout",
        "added to their own",
    ),
    "groups start at multiples of 16": (
        EXPERTS,
        inputs(x1=pick(lambda i: np.r_[:20, 16:47, 48:61], 1)),
        "operand_layout",
        "at rows 16 to 46 in place of rows 20 to 50 for expert 2 and at rows 48 to 60 in place",
    ),
    "scales 24 columns off on one rank": (
        INT8,
        inputs(x2_scale=put(2, roll(-24, 2))),
        "line_factor",
        "at columns 24 to 95 in place of columns 0 to 71",
        2,
    ),
    "group scales 5 columns off": (
        WEIGHTS,
        inputs(x2_scale=roll(5, 2)),
        "scale_layout",
        "at columns 0 to 90 in place of columns 5 to 95",
    ),
    "a tile of the last expert's weights": (
        EXPERTS,
        inputs(x2=put(_[3, :64], roll(1, 0))),
        "operand_rank",
        "k indices 0 to 63",
    ),
    "scale on the running sum": (BLOCK, scale_on_the_running_sum, "scale_layout", "running sum"),
    "groups of 32 for 64": (WEIGHTS, narrow_groups, "scale_layout", "along k is 32, not 64"),
    "half of k is not scaled": (
        ONE_INT8,
        unscaled_head,
        "line_factor",
        "not applied, for k indices 0 to 127",
    ),
    "token scale along the columns": (
        ONE_INT8,
        lambda c: c.but(
            x1_scale=np.ones_like, x2_scale=c.x2_scale * c.x1_scale[:, np.arange(N) % M, 0]
        ).run(),
        "line_factor",
        "x1_scale is applied along the columns",
    ),
    "bias by rows": (
        ONE,
        lambda c: c.but(bias=None).exact()[0] + c.bias[0, :M, None].astype(F32),
        "bias",
        "indexed by the row",
    ),
    "maximum for sum": (PLAIN, lambda c: c.partials().max(axis=0), "elementwise", "maximum"),
    "padding repeats the last k": (
        ONE,
        inputs(x1=put(_[..., -1], lambda x: 8 * x)),
        "k_element",
        "counted 8 times",
    ),
    "product of scales in float16": (
        INT8,
        scale_product_in_float16,
        "rounding",
        "x1_scale * x2_scale is rounded to float16",
    ),
    "stochastic rounding": (ONE, stochastic, "unexplained", "no pattern"),
    "never ran": (PLAIN, result(np.zeros_like), "unwritten", "Check that the kernel ran"),
    "a poisoned buffer": (ONE, result(lambda y: 0 * y + 7), "unwritten", "the value 7"),
    "one core's stripes": (
        PLAIN,
        result(stripes),
        "unwritten",
        "rows 4 to 7 of ranks 0 to 3",
    ),
    "one core's tiles": (ONE, result(diagonal_tiles), "unwritten", "NaN"),
    "an expert skipped": (EXPERTS, result(put(_[51:], 0)), "region", "expert 3"),
    "channel scale left out": (
        INT8,
        inputs(x2_scale=np.ones_like),
        "line_factor",
        "x2_scale is not applied",
    ),
    "channel 0's scale for all": (
        INT8,
        inputs(x2_scale=first(2)),
        "line_factor",
        "x2_scale is read at column 0",
    ),
    "scales rounded": (
        INT8,
        inputs(x1_scale=lambda s: s.astype(BF16), x2_scale=lambda s: s.astype(BF16)),
        "line_factor",
        "x1_scale and x2_scale are rounded to bfloat16",
    ),
    "token scale by local row": (
        INT8,
        inputs(x1_scale=pick(lambda i: i % SHARE, 1)),
        "line_factor",
        "row i % 16",
    ),
    "scale squared on one rank": (
        INT8,
        inputs(x2_scale=put(2, np.square)),
        "line_factor",
        "applied twice",
        2,
    ),
    "channel scales shuffled": (ONE_INT8, inputs(x2_scale=shuffled(2)), "line_factor", "x2_scale"),
    "ranks' token scales shuffled": (INT8, inputs(x1_scale=shuffled(1)), "line_factor", "x1_scale"),
    "scale missing in the last tile": (
        ONE_INT8,
        inputs(x2_scale=put(_[..., 64:], 1)),
        "line_factor",
        "not applied, only in output columns 64 to 95",
    ),
    "block scales one late": (
        BLOCK,
        inputs(x2_scale=pick(lambda b: np.maximum(b - 1, 0), 1)),
        "scale_layout",
        "k-block i - 1",
    ),
    "last block's scale stale": (
        BLOCK,
        inputs(x1_scale=put(_[1, :, 3], roll(1, 2))),
        "scale_layout",
        "192 to 255",
        1,
    ),
    "one of each MX pair": (MX, inputs(x2_scale=first(3)), "scale_layout", "each group of 2"),
    "group scales shuffled": (WEIGHTS, inputs(x2_scale=shuffled(2)), "scale_layout", "x2_scale"),
    "first group's scale for all": (
        WEIGHTS,
        inputs(x2_scale=first(1)),
        "scale_layout",
        "k-block 0",
    ),
    "rank 0's weights everywhere": (
        PLAIN,
        inputs(x2=first(0)),
        "operand_rank",
        "every rank uses rank 0's x2",
    ),
    "one rank has another's scale": (
        INT8,
        inputs(x2_scale=put(3, roll(2, 0))),
        "operand_rank",
        "rank 3 uses rank 1's x2_scale",
        3,
    ),
    "scaled after the sum": (
        INT8,
        scaled_after_the_sum,
        "operand_rank",
        "the rank that holds a row",
    ),
    "gather with another's weights": (
        GATHERED,
        inputs(x2=put(1, first(0))),
        "operand_rank",
        "rank 0's x2",
        1,
    ),
    "scales not gathered": (
        GATHERED,
        inputs(x1_scale=first(0)),
        "operand_rank",
        "rank 0's x1_scale",
    ),
    "no reduction": (BIASED, own_partial, "operand_rank", "no reduction"),
    "no AllReduce": (
        RESIDUAL,
        lambda c: c.partials().reshape(-1, N),
        "operand_rank",
        "no reduction",
    ),
    "a ring one step short": (PLAIN, short_ring, "operand_rank", "lacks rank d + 1"),
    "two ranks dropped": (INT8, partials(put(_[2:], 0)), "rank_factor", "ranks 2 to 3 are missing"),
    "next expert's weights": (
        EXPERTS,
        inputs(x2=roll(-1, 0)),
        "operand_rank",
        "expert 0 uses expert 1's",
    ),
    "empty expert not skipped": (
        EXPERTS,
        inputs(sizes=(20, 31, 13, 0)),
        "operand_rank",
        "empty group",
    ),
    "a group's edge off by one": (
        EXPERTS,
        inputs(sizes=(21, 0, 30, 13)),
        "operand_rank",
        "row 20 of expert 2 goes to expert 0",
    ),
    "batch shares a weight": (
        BATCH,
        inputs(x2=first(0)),
        "operand_rank",
        "every batch entry uses batch entry 0's x2",
    ),
    "rank 0's bias after the scatter": (
        BIASED,
        lambda c: c.but(bias=None).run() + c.bias[0].astype(F32),
        "bias",
        "rank 0's bias is added once, after the sum",
        0,
    ),
    "bias for each tile of k": (ONE, inputs(bias=lambda b: 4 * b), "bias", "counted 4 times"),
    "bias without its tile's offset": (
        ONE,
        inputs(bias=pick(lambda j: j % 32, 1)),
        "bias",
        "column i % 32",
    ),
    "bias shuffled": (ONE_INT8, inputs(bias=shuffled(1)), "bias", "a constant is added"),
    "expert 0's bias for all": (EXPERTS, inputs(bias=first(0)), "bias", "expert 0's bias"),
    "residual left out": (RESIDUAL, inputs(residual=None), "bias", "the residual is missing"),
    "offset subtracted": (
        WEIGHTS,
        inputs(x2_offset=np.negative),
        "bias",
        "x2_offset is subtracted",
    ),
    "int8 as uint8": (
        ONE_INT8,
        inputs(x2=lambda x: x.view(np.uint8)),
        "format",
        "x2 are read as uint8",
    ),
    "int8 as uint8, int32 out": (
        INT32,
        inputs(x1=lambda x: x.view(np.uint8)),
        "format",
        "x1 are read as uint8",
    ),
    "bfloat16 inputs as float16": (
        PLAIN,
        inputs(x1=lambda x: x.view(F16), x2=lambda x: x.view(F16)),
        "format",
        "x1 and x2 are read as float16",
    ),
    "float16 output as bfloat16": (
        ONE,
        lambda c: c.exact()[0].astype(F16).view(BF16),
        "format",
        "the output's bits are float16",
    ),
    "partials summed as float16": (
        PLAIN,
        lambda c: (
            c.partials().astype(BF16).view(F16).astype(F32).sum(axis=0).astype(F16).view(BF16)
        ),
        "format",
        "summed over ranks as float16",
    ),
    "k padded with what follows": (
        call(GROUPED, "plain", shape=(M, 40, N)),
        unmasked_padding,
        "k_block_factor",
        "runs to 48, not 40",
    ),
    "peers are read at shard 0": (
        INT8,
        peers_at_shard_0,
        "shard_order",
        "rank 1 adds shard 0 of ranks 0 and 2 to 3",
    ),
    "each rank keeps its own scales": (
        GATHERED,
        own_token_scales,
        "operand_rank",
        "uses its own x1_scale",
    ),
    "accumulator overflows float16": (
        call(MATMUL, "int8", dtype=F16),
        through_float16,
        "rounding",
        "overflows",
    ),
    "one weight is wrong": (ONE, inputs(x2=put(_[0, 5, 7], 9)), "k_element", "single value of x2"),
    "x @ w + b": (
        ONE,
        lambda c: c.run(c.but(bias=None).partials() + c.bias.astype(F32)),
        "rounding",
        "rounded to bfloat16 before y + bias",
    ),
    "acc * s1 * s2": (
        call(MATMUL, "int8", dtype=F16, shape=(256, 64, 512)),
        left_to_right,
        "rounding",
        "y * x1_scale, then y * x2_scale",
    ),
    "output truncated": (ONE, lambda c: truncated(c.exact()[0]), "rounding", "toward zero"),
    "partials truncated": (
        INT8,
        lambda c: c.run(truncated(c.exact())),
        "rounding",
        "each partial is rounded toward zero",
    ),
    "through bfloat16": (
        SQUARE,
        lambda c: c.exact()[0].astype(BF16).astype(F32),
        "rounding",
        "rounded to bfloat16",
    ),
    "a 16-bit accumulator": (
        PLAIN,
        narrow_accumulator,
        "rounding",
        "after each tile of 32 k indices",
    ),
    "dequantized first": (
        BLOCK,
        lambda c: c.run(np.matmul(*map(c.cast, c.factors()))),
        "rounding",
        "dequantized to bfloat16",
    ),
    "int16 saturation": (INT32, result(lambda y: y.clip(-(2**15), 2**15 - 1)), "rounding", "32767"),
    "int16 overflow": (
        INT32,
        result(lambda y: y.astype(int).astype(np.int16)),
        "rounding",
        "wraps around at 16 bits",
    ),
    "ReLU": (ONE, result(lambda y: y.clip(0)), "elementwise", "ReLU is applied to the result"),
    "ReLU before the sum": (
        PLAIN,
        partials(lambda y: y.clip(0)),
        "elementwise",
        "each rank's partial",
    ),
    "SiLU": (EXPERTS, lambda c: c.exact()[0] / (1 + np.exp(-c.exact()[0])), "elementwise", "SiLU"),
    "a clamp": (INT8, result(lambda y: y.clip(-20, 20)), "elementwise", "[-20, 20]"),
    "some other function": (ONE, result(np.cbrt), "unexplained", "a function f"),
    "only the last tile of k": (
        ONE,
        inputs(x1=put(_[..., :192], 0)),
        "k_block_factor",
        "indices 0 to 191",
    ),
    "an odd range of k": (
        INT8,
        inputs(x1=put(_[1, :, 37:101], 0)),
        "k_block_factor",
        "indices 37 to 100",
        1,
    ),
    "every other tile of k": (
        PLAIN,
        inputs(x1=lambda x: x * (np.arange(K) // 32 % 2)),
        "k_block_factor",
        "are missing",
    ),
    "each tile one short": (
        INT32,
        inputs(x1=lambda x: x * (np.arange(K) % 64 < 63)),
        "k_element",
        "every 64",
    ),
    "a tile of k used twice": (
        ONE,
        inputs(x1=put(_[..., 64:128], roll(64, 2)), x2=put(_[:, 64:128], roll(64, 1))),
        "k_block_factor",
        "counted 2 times",
    ),
    "a tile added twice": (
        PLAIN,
        result(put(_[16:32, 32:64], lambda y: 2 * y)),
        "uniform_factor",
        "columns 32 to 63",
        1,
    ),
    "one expert loses its tail": (
        EXPERTS,
        inputs(x2=put(_[2, 224:], 0)),
        "k_block_factor",
        "expert 2",
    ),
    "one rank's AllReduce lacks a peer": (
        RESIDUAL,
        only_in(_[M : 2 * M], DROPPED),
        "rank_factor",
        "rows 0 to 63 of rank 1",
        2,
    ),
}
