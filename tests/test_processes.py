"""What can only be seen in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


def python(*arguments, **variables):
    environment = os.environ | {"XLA_FLAGS": ""} | variables
    environment.pop("PJRT_NPROC", None)
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    return result.stdout


def test_help_starts_no_jax():
    code = """
import sys
from ascendjax._src.cli.app import app
app(["--help"], standalone_mode=False)
assert "jax" not in sys.modules
"""
    assert "run" in python("-c", code)


def test_importing_changes_no_setting_and_queued_calls_finish():
    code = """
import os, jax, numpy as np
before = dict(jax.config.values), dict(os.environ)
import ascendjax as aj
os.cpu_count = lambda: 64  # A small container on a large host.
os.sched_getaffinity = lambda pid: {0, 1}
for name in aj.__all__:
    getattr(aj, name)
assert ({key: jax.config.values[key] for key in before[0]}, dict(os.environ)) == before
aj.use_virtual_devices(8)
aj.use_virtual_devices(2)
assert jax.device_count() == 8
# The deadlock is a race, so finishing does not show that the guard is on.
assert jax.__version_info__ >= (0, 12, 1) or os.environ["PJRT_NPROC"] == "16"
assert os.environ["XLA_FLAGS"].count("terminate_timeout") == 1 and "=77" in os.environ["XLA_FLAGS"]
x = np.ones((8, 8, 8), np.float32)
results = [aj.simulate(x, x) for _ in range(700)]
own = jax.pmap(lambda x: aj.matmul_reduce_scatter(x, x, axis_name="r"), "r")
results += [own(x) for _ in range(3000)]
print(jax.block_until_ready(results)[-1][0, 0, 0])
"""
    flags = "--xla_cpu_collective_call_terminate_timeout_seconds=77"
    assert python("-c", code, XLA_FLAGS=flags) == "64.0\n"


@pytest.mark.parametrize(("chosen", "expected"), [("", "cpu"), ("cuda,cpu", "cuda,cpu")])
def test_virtual_devices_are_the_default_unless_platforms_were_chosen(chosen, expected):
    code = "import jax, ascendjax as aj; aj.use_virtual_devices(2); print(jax.config.jax_platforms)"
    assert python("-c", code, JAX_PLATFORMS=chosen).strip() == expected


def test_xla_flags_may_name_a_file(tmp_path):
    (tmp_path / "flags").write_text("--xla_force_host_platform_device_count=3\n")
    code = """
import os, jax, pytest, ascendjax as aj
path = os.environ["XLA_FLAGS"]
os.environ["XLA_FLAGS"] = path + ".missing"
with pytest.raises(aj.AscendError, match="XLA_FLAGS"):
    aj.use_virtual_devices(2)
os.environ["XLA_FLAGS"] = path
aj.use_virtual_devices(2)
print(jax.device_count(), "terminate_timeout" in os.environ["XLA_FLAGS"])
"""
    assert python("-c", code, XLA_FLAGS=str(tmp_path / "flags")) == "3 True\n"


@pytest.mark.slow
def test_four_processes_give_the_bits_of_one():
    assert python(SCRIPTS / "distributed.py", "--ranks", "4").count("same bits") == 12


@pytest.mark.slow
def test_a_rank_that_is_over_a_minute_late_does_not_abort():
    code = """
import time, jax, numpy as np, ascendjax as aj
aj.use_virtual_devices(2)
def stall(x):
    time.sleep(65 * x.item(0))
    return x
def rank(x):
    return aj.reduce_scatter(jax.pure_callback(stall, x, x), axis_name="r")
print(jax.pmap(rank, "r")(np.float32([[0, 0], [1, 1]])).tolist())
"""
    assert python("-c", code) == "[[1.0], [1.0]]\n"


@pytest.mark.slow
def test_64_ranks_on_devices_equal_the_serial_driver():
    code = """
import numpy as np, ascendjax as aj
aj.use_virtual_devices(64)
rng = np.random.default_rng(0)
x1, x2 = (rng.integers(-9, 9, (64, *shape)).astype(np.float16) for shape in ((64, 256), (256, 8)))
for target in (None, "950"):
    a, b = (np.asarray(aj.simulate(x1, x2, target=target, driver=d)) for d in ("pmap", "serial"))
    print(a.tobytes() == b.tobytes())
"""
    assert python("-c", code) == "True\nTrue\n"
