"""torch_npu's functions, translated to the operators and the quantizers.

`module.py` has the public class. Each of its functions is written once, with the vendor's
signature, in `matmuls.py`, `grouped.py`, `collectives.py` or `quantizers.py`. There it only reads
its arguments, and returns a call that can be run or verified. The chips' rules are in `targets`.

No file here imports torch before it is given a tensor.
"""
