"""One of four ranks of `test_collectives.py`. It checks its result of each collective."""

import datetime
import sys

import pytest
import torch.distributed as dist

import ascendjax as aj
from tests.torch_npu.support import (
    A2,
    A950,
    E8M0,
    FP4,
    assert_equal,
    integers,
    mx_matrix,
    powers_of_two,
    scales,
    torch,
)

BF16, F16 = torch.bfloat16, torch.float16


def reduce_scatter_in_the_order_of_the_chip(rank):
    x, w = integers(4, 16, 256), integers(4, 32, 256)
    t, s = scales(4, 16, 1), scales(4, 1, 32)
    partials = (x.float() @ w.float().mT * s * t).to(BF16)[:, 4 * rank : 4 * rank + 4]
    expected = partials[rank]
    for other in range(4):  # The own partial comes first, and each addition rounds.
        expected = expected + partials[other] if other != rank else expected
    assert not torch.equal(expected, partials.float().sum(0).to(BF16))
    args = x[rank], w[rank].t(), "hcom", 4
    call = {"x1_scale": t[rank], "x2_scale": s[rank], "comm_mode": "aiv"}
    assert_equal(A2.npu_mm_reduce_scatter_base(*args, **call), expected)
    assert A2.verify(expected, "npu_mm_reduce_scatter_base", *args, **call).verdict == "pass"
    wrong = expected * 2 if rank == 2 else expected
    report = A2.verify(wrong, "npu_mm_reduce_scatter_base", *args, **call)
    assert (report.verdict, report.first[0] // 4) == ("fail", 2)
    with pytest.raises(RuntimeError, match="input must be the same for every rank"):
        A2.npu_mm_reduce_scatter_base(x[rank, : 8 if rank == 3 else 16], *args[1:], **call)


def mx_in_pairs(rank, pair):
    """The sum of two ranks is the same in any order."""
    x, x_scale, x_values = mx_matrix(4, 4, 256, fp4=True)
    w, w_scale, w_values = mx_matrix(4, 8, 256, fp4=True)
    members = slice(rank // 2 * 2, rank // 2 * 2 + 2)
    call = {"x1_scale": x_scale[rank], "x2_scale": w_scale[rank].transpose(0, 1), "y_dtype": BF16}
    call |= {"x1_dtype": FP4, "x2_dtype": FP4, "x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0}
    first, second = (x_values @ w_values.mT).to(BF16)[members]
    y, amax = A950.npu_quant_mm_reduce_scatter(x[rank], w[rank].t(), pair, 2, **call)
    assert_equal(y, (first + second).chunk(2)[rank % 2])
    assert amax is None

    y, rows, _ = A950.npu_all_gather_quant_mm(x[rank], w[rank].t(), pair, 2, **call)
    assert_equal(y, (x_values[members].flatten(0, 1) @ w_values[rank].t()).to(BF16))
    assert_equal(rows, x[members].flatten(0, 1))


def all_gather(rank):
    x, w = integers(4, 2, 256, dtype=BF16), integers(4, 256, 8, dtype=BF16)
    expected = (x.flatten(0, 1).float() @ w[rank].float()).to(BF16), x.flatten(0, 1)
    assert_equal(A2.npu_all_gather_base_mm(x[rank], w[rank], "hcom", 4), expected)
    y, rows = A2.npu_all_gather_base_mm(x[rank], w[rank], "hcom", 4, gather_output=False)
    assert_equal((y, rows), (expected[0], torch.empty(0, dtype=BF16)))


def all_reduce_in_named_pairs(rank, pair):
    x, w, x3 = integers(4, 2, 3, 64), integers(4, 64, 8), integers(4, 2, 3, 8, dtype=F16)
    t, s = powers_of_two(4, 6), powers_of_two(8)
    partials = (x.float() @ w.float()[:, None] * s * t.view(4, 2, 3, 1)).half() + x3
    args = x[rank], w[rank], "pair"
    call = {"dequant_scale": s, "pertoken_scale": t[rank], "x3": x3[rank]}
    with pytest.raises(RuntimeError, match="does not say which process group"):
        A2.npu_mm_all_reduce_base(*args, **call)
    named = aj.TorchNpu("A2", groups={"pair": pair})
    y = named.checked(named).npu_mm_all_reduce_base(*args, **call)
    assert_equal(y, partials[rank] + partials[rank ^ 1])


def main(rank, store):
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=4, rank=rank)
    pair, _ = dist.new_subgroups(2)
    torch.manual_seed(0)  # Every rank makes the tensors of all ranks.
    reduce_scatter_in_the_order_of_the_chip(rank)
    mx_in_pairs(rank, pair)
    all_gather(rank)
    all_reduce_in_named_pairs(rank, pair)
    dist.barrier()
    dist.destroy_process_group()
    print("finished")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
