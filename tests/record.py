"""Shows what a change does to results: `python -m tests.record BEFORE [AFTER]`.

Each argument is a git revision, or a recording that `--save` wrote. Without AFTER, the working
tree is used. The same seeded calls run on both versions of the library. Their output bits,
gradients, refusals and findings are compared, and the exit code is 1 if any of them differ.
The wording of messages is not compared.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

ROOT = Path(__file__).parents[1]
PRESETS = ("int8", "fp8", "hifloat8", "fp8_block", "fp8_deepseek", "mxfp8", "mxfp4")
PRESETS += ("w8a16", "w4a16", "w4a8_mx")
FORMATS = ("float8_e4m3fn", "float8_e5m2", "hifloat8", "float4_e2m1fn", "int8", "int4")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", metavar="VERSION")
    parser.add_argument("--save", type=Path, help="record the importable library in this file")
    parser.add_argument("--only", default="", help="only the calls whose names start with this")
    options = parser.parse_args()
    if options.save:
        options.save.write_text(json.dumps(record(options.only), indent=1))
        return
    if len(options.versions) not in (1, 2):
        parser.error("give one or two versions")
    before, after = (load(version, options.only) for version in [*options.versions, None][:2])
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    for name in changed:
        print(f"{name}\n  before: {before.get(name)}\n  after:  {after.get(name)}")
    print(f"{len(changed)} of {len(before | after)} calls differ.")
    sys.exit(bool(changed))


def load(version, only):
    """The recording of a file, of a git revision, or of the working tree if `version` is None."""
    if version and Path(version).is_file():
        saved = json.loads(Path(version).read_text())
        return {name: result for name, result in saved.items() if name.startswith(only)}
    with tempfile.TemporaryDirectory() as folder:
        if version:
            archive = subprocess.check_output(["git", "archive", version, "ascendjax"], cwd=ROOT)
            subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        # Python looks in the current folder first, so it finds the library that was unpacked there.
        command = [sys.executable, "-m", "tests.record", "--save", "out.json", "--only", only]
        subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
        return json.loads(Path(folder, "out.json").read_text())


def record(only):
    import ascendjax as aj

    aj.use_virtual_devices(4)
    results = {}
    for group in (operators, layer_operators, quantizers, layers, models, vector_unit, findings):
        for name, call in group(aj):
            name = f"{group.__name__}/{name}"
            if name.startswith(only):
                try:
                    results[name] = summarize(call(np.random.default_rng(0)), aj)
                except aj.AscendError as error:
                    results[name] = f"refused with status {error.status}"
    return results


def summarize(result, aj):
    """A report's figures and findings without their messages, or a hash of each array."""
    if isinstance(result, aj.Report):
        fields = ("kind", "rank", "k_block", "factor", "k_range", "rows", "columns", "tie")
        found = [[getattr(finding, field) for field in fields] for finding in result.findings]
        return str([result.verdict, result.failing, result.suspect, result.undecided, found])
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(result)]
    return [f"{x.dtype}{x.shape} {hashlib.sha256(x.tobytes()).hexdigest()[:16]}" for x in arrays]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def value_and_gradients(function, rng, *arrays):
    """The result, and the gradient of each array for a random cotangent."""
    cotangent = normal(rng, *jax.eval_shape(function, *arrays).shape)

    def run(*arrays):
        y, backward = jax.vjp(function, *arrays)
        return y, backward(cotangent.astype(y.dtype))

    return jax.jit(run)(*arrays)


def operators(aj):
    from tests.ops.test_schemes import CHIPS, PUBLISHED

    def run(case, operator, driver, rng):
        arrays, options = case.draw(rng, 2)
        return aj.simulate(**arrays, **options, operator=operator, driver=driver)

    for case in PUBLISHED + CHIPS:
        case = dataclasses.replace(case, shape=(8, 290, 134))
        yield f"scatter {case}", functools.partial(run, case, "matmul_reduce_scatter", "pmap")
        if case.target:
            yield f"gather {case}", functools.partial(run, case, "all_gather_matmul", "serial")


def layer_operators(aj):
    from tests.oracles import layer_operators as oracle

    def run(call, rng):
        arrays = call.draw(rng, (8, 256, 64))
        if call.operator == oracle.ALL_REDUCE:
            return aj.simulate(**arrays, **call.options, operator=call.operator, driver="serial")
        if call.operator == oracle.GROUPED:
            return aj.grouped_matmul(
                **arrays, **call.options, group_list=(3, 5), group_list_type="sizes"
            )
        return aj.matmul(**arrays, **call.options)

    choose = random.Random(0)
    for operator in oracle.OPERATORS:
        for chip in ("A2", "950"):
            calls = list(oracle.neighbourhood(operator, chip))
            taken = choose.sample(list(filter(oracle.is_computed_here, calls)), 10)
            published = [dataclasses.replace(call, target=None) for call in taken[:3]]
            for call in taken + published + choose.sample(calls, 20):
                yield str(call), functools.partial(run, call)


def quantizers(aj):
    def run(format, granularity, target, rng, **options):
        x = (normal(rng, 8, 160) * np.logspace(-9, 9, 8)[:, None]).astype(ml_dtypes.bfloat16)
        q = aj.quantize(x, aj.Quantizer(format, granularity, **options), target=target)
        return q, q.dequantize()

    for format in FORMATS:
        for granularity in ("tensor", "channel", (4, 32), "mx"):
            yield f"{format} {granularity}", functools.partial(run, format, granularity, None)
    for target in (None, "A2", "950"):
        int8 = functools.partial(run, "int8", "channel", target)
        yield f"symmetric {target}", int8
        yield f"asymmetric {target}", functools.partial(int8, symmetric=False)
    yield "ceil", functools.partial(run, "float8_e4m3fn", "mx", "950", scale_rule="ceil")


def layers(aj):
    def linear(recipe, target, rng):
        layer = functools.partial(aj.linear, recipe=recipe, target=target)
        arrays = normal(rng, 4, 256), normal(rng, 256, 64), normal(rng, 64)
        return value_and_gradients(layer, rng, *(x.astype(ml_dtypes.bfloat16) for x in arrays))

    def parallel(layer, recipe, rng):
        mapped = jax.pmap(functools.partial(layer, axis_name="r", recipe=recipe), axis_name="r")
        x, w = normal(rng, 4, 8, 256), normal(rng, 4, 256, 16)
        y, backward = jax.vjp(mapped, x, w)
        return y, backward(normal(rng, *y.shape))

    def experts(recipe, rng):
        layer = functools.partial(aj.ragged_dot_with(recipe), group_sizes=np.int32([3, 5]))
        return value_and_gradients(layer, rng, normal(rng, 8, 128), normal(rng, 2, 128, 16))

    def einsum(recipe, rng):
        layer = functools.partial(aj.einsum_with(recipe), "bhd,hdn->bn")
        return value_and_gradients(layer, rng, normal(rng, 4, 2, 64), normal(rng, 2, 64, 8))

    for recipe in PRESETS:
        for target in (None, "A2", "950"):
            yield f"linear {recipe} {target}", functools.partial(linear, recipe, target)
    for recipe in ("int8", "fp8_block", "mxfp8"):
        yield f"row {recipe}", functools.partial(parallel, aj.row_parallel_linear, recipe)
        yield f"column {recipe}", functools.partial(parallel, aj.column_parallel_linear, recipe)
        yield f"experts {recipe}", functools.partial(experts, recipe)
        yield f"einsum {recipe}", functools.partial(einsum, recipe)
    preset = aj.Recipe.preset("fp8")
    backward = dataclasses.replace(preset, grad=preset.x)
    yield "quantized gradients", functools.partial(linear, backward, None)


def models(aj):
    def mlp(params, x):
        return jax.nn.relu(x @ params["up"]) @ params["down"]

    def run(rules, static, rng):
        params, x = {"up": normal(rng, 64, 128), "down": normal(rng, 128, 32)}, normal(rng, 8, 64)
        scales = aj.calibrate(mlp, rules, params, [(x,)]) if static else None
        return value_and_gradients(aj.quantize_model(mlp, rules, scales=scales), rng, params, x)

    yield "mxfp8", functools.partial(run, "mxfp8", False)
    yield "static fp8", functools.partial(run, "fp8", True)
    yield "rules", functools.partial(run, {"up": "w8a16", "down": aj.RowParallel("int8", 2)}, False)


def vector_unit(aj):
    forms = {
        "count": {"count": 200},
        "mask": {"mask": 37, "repeat_time": 2},
        "bits": {"mask": [0xF0F0_1234_0000_00FF, 0], "repeat_time": 3},
        "strides": {"mask": 50, "repeat_time": 2, "repeat_params": aj.UnaryRepeatParams(2, 1, 16)},
    }

    def run(name, dtype, form, rng):
        instruction = functools.partial(getattr(aj.vector, name), **form)
        dst, src = ((100 * normal(rng, 512)).astype(dtype) for _ in range(2))
        if dtype != np.float32:
            return instruction(dst, src, 5)
        return value_and_gradients(instruction, rng, dst, src, np.float32(1.5))

    integers = [(name, np.int16) for name in ("ands", "ors", "adds", "shift_right")]
    for name, dtype in [*integers, ("ands", np.uint16), ("adds", np.float32), ("muls", np.float32)]:
        for label, form in forms.items():
            yield f"{name} {dtype.__name__} {label}", functools.partial(run, name, dtype, form)


def findings(aj):
    from tests.verification.planted_bugs import BUGS
    from tests.verification.test_quantized import WRONG, X

    def matmul(case, bug, rng):
        return case.verify(np.asarray(bug(case)).reshape(-1, case.x2.shape[2]))

    def quantizer(kernel, quantizer, rng):
        return aj.verify_quantized(kernel(X, quantizer), X, target=None)

    for name, (case, bug, *_) in BUGS.items():
        yield name, functools.partial(matmul, case, bug)
    for number, (kernel, wanted, *_) in enumerate(WRONG):
        yield f"quantizer {number}", functools.partial(quantizer, kernel, wanted)


if __name__ == "__main__":
    main()
