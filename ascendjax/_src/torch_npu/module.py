"""`TorchNpu`, which stands in for the module torch_npu, and the wrapper that `checked` returns."""

import collections
import dataclasses
import functools
import inspect
import os
import shlex
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from ascendjax._src.arguments import TargetName, flag
from ascendjax._src.errors import AscendError, static_int, warn
from ascendjax._src.host_arrays import is_torch_tensor
from ascendjax._src.targets.chips import get_target
from ascendjax._src.torch_npu import collectives, grouped, matmuls, quantizers
from ascendjax._src.torch_npu.calls import Judged, NpuCall
from ascendjax._src.torch_npu.collectives import CollectiveCall, ProcessGroup
from ascendjax._src.torch_npu.refusals import (
    MissingFunctionError,
    NpuError,
    WrongResultError,
    as_npu_errors,
)
from ascendjax._src.torch_npu.tensors import TAGS
from ascendjax._src.verification.report import Report

_Arguments = ParamSpec("_Arguments")
# These only move bits, so there is no rounding to judge.
_EXACT_FUNCTIONS = ("npu_trans_quant_param", "npu_convert_weight_to_int4pack", "npu_format_cast")


def _method(
    translate: Callable[Concatenate[TargetName, _Arguments], Any],
) -> Callable[Concatenate["TorchNpu", _Arguments], Any]:
    """Turns a translation, whose first parameter is the target, into a method that runs it."""

    @functools.wraps(translate)
    def method(self: "TorchNpu", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        with as_npu_errors({}):
            call = self._translate(translate.__name__, args, kwargs)
            return call.run() if isinstance(call, NpuCall) else call

    first, *others = inspect.signature(translate).parameters.values()
    own = first.replace(name="self", annotation=first.empty)
    method.__signature__ = inspect.Signature([own, *others])  # type: ignore[attr-defined]
    return method


class TorchNpu:
    """torch_npu's quantization and matmul functions on a CPU, as one chip computes them.

    The functions have the vendor's names, arguments, defaults and results, and take and return
    torch tensors. No gradient passes through them. The dtype tags, such as `hifloat8`, are
    attributes too. Each refusal is both an AscendError and a RuntimeError. An argument or a
    function that is not modelled raises NotModelledError.

    Args:
        target: "A2", "A3" or "950".
        groups: the `torch.distributed` process group of each `hcom` string. It is needed only
            for a group that is smaller than the default one.

    Examples:
        >>> import torch
        >>> torch_npu = aj.TorchNpu("A2")
        >>> x, x_scale = torch_npu.npu_dynamic_quant(torch.tensor([[127.0, 64.0]]).half())
        >>> w = torch.tensor([[1, 2]], dtype=torch.int8)
        >>> call = {"pertoken_scale": x_scale, "output_dtype": torch.float16}
        >>> y = torch_npu.npu_quant_matmul(x, w.t(), torch.tensor([0.5]), **call)
        >>> y.tolist()
        [[127.5]]
        >>> torch_npu.verify(y, "npu_quant_matmul", x, w.t(), torch.tensor([0.5]), **call).verdict
        'pass'
    """

    def __init__(
        self, target: TargetName, *, groups: Mapping[str, ProcessGroup] | None = None
    ) -> None:
        with as_npu_errors({}):
            self._target = get_target(target).name
        self._groups = dict(groups or {})

    npu_mm_reduce_scatter_base = _method(collectives.npu_mm_reduce_scatter_base)
    npu_quant_mm_reduce_scatter = _method(collectives.npu_quant_mm_reduce_scatter)
    npu_all_gather_base_mm = _method(collectives.npu_all_gather_base_mm)
    npu_all_gather_quant_mm = _method(collectives.npu_all_gather_quant_mm)
    npu_mm_all_reduce_base = _method(collectives.npu_mm_all_reduce_base)
    npu_quant_matmul = _method(matmuls.npu_quant_matmul)
    npu_weight_quant_batchmatmul = _method(matmuls.npu_weight_quant_batchmatmul)
    npu_grouped_matmul = _method(grouped.npu_grouped_matmul)
    npu_dynamic_quant = _method(quantizers.npu_dynamic_quant)
    npu_dynamic_mx_quant = _method(quantizers.npu_dynamic_mx_quant)
    npu_quantize = _method(quantizers.npu_quantize)
    npu_trans_quant_param = _method(quantizers.npu_trans_quant_param)
    npu_convert_weight_to_int4pack = _method(quantizers.npu_convert_weight_to_int4pack)
    npu_format_cast = _method(quantizers.npu_format_cast)

    def verify(self, actual: Any, function: str, /, *args: Any, **kwargs: Any) -> Report:
        """Judges what one of the functions returned on a device, and says why it is wrong.

        Args:
            actual: the function's result, as it returned it. The tensors may be on any device.
            function: its name, such as "npu_quant_matmul".
            args, kwargs: its own arguments. For a collective, either every rank of the group calls
                `verify` with its own, or one process passes a list of each rank's for `actual` and
                for each tensor. A tensor that all ranks share needs no list.

        Returns:
            The report of `verify`, or for a quantizer that of `verify_quantized`, in torch_npu's
            names. For a collective it covers all ranks.
        """
        return self._judge(actual, function, args, kwargs).report

    def checked(
        self,
        real: Any,
        every: int = 1,
        *,
        allow_suspect: bool = False,
        save_to: str | os.PathLike[str] | None = None,
    ) -> Any:
        """Wraps the real torch_npu, so that its results are verified while a model runs.

        A wrong result raises an AssertionError, whose `report` is that of `verify`. A call that
        cannot be judged gives an AscendWarning. This has not run on a device.

        Args:
            real: the module torch_npu.
            every: judges the first call of each function, and then one in every so many.
            allow_suspect: accept the verdict "suspect" too.
            save_to: a folder. A matmul call that does not pass is saved in a new case folder
                there, which `ascendjax verify` reads.

        Returns:
            An object with all the attributes of `real`. Its `judged` counts the calls of each
            function that have passed.
        """
        with as_npu_errors({}):
            every, allows = static_int("every", every, 1), flag(allow_suspect, "allow_suspect")
        return _Checked(self, real, every, allows, None if save_to is None else Path(save_to))

    def __getattr__(self, name: str) -> Any:
        if name in TAGS:
            return TAGS[name]
        if name.startswith("npu_"):
            raise _missing(name)
        raise AttributeError(f"TorchNpu has torch_npu's functions and dtype tags, but no {name}.")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *TAGS]

    def __repr__(self) -> str:
        return f"TorchNpu({self._target!r})"

    def _translate(self, function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = _TRANSLATIONS[function](self._target, *args, **kwargs)
        if isinstance(call, CollectiveCall):
            return dataclasses.replace(call, groups=self._groups)
        return call

    def _judge(
        self, actual: Any, function: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Judged:
        if not isinstance(function, str):
            raise NpuError("Pass the result, then the function's name, and then its arguments.")
        if function not in _TRANSLATIONS:
            raise _missing(function)
        if function in _EXACT_FUNCTIONS:
            raise NpuError(f"{function} has one right result; compare with ours by torch.equal.")
        is_collective = "hcom" in inspect.signature(_TRANSLATIONS[function]).parameters
        lists = [x for x in (*args, *kwargs.values()) if is_collective and _is_per_rank(x)]
        with as_npu_errors({}):
            if not lists:
                return self._translate(function, args, kwargs).judge(actual)
            ranks = len(lists[0])
            if not isinstance(actual, list | tuple) or {len(x) for x in (actual, *lists)} != {
                ranks
            }:
                raise NpuError(f"actual and each list of tensors must have all {ranks} ranks.")
            calls = [
                self._translate(
                    function,
                    tuple(_of_rank(x, rank) for x in args),
                    {name: _of_rank(x, rank) for name, x in kwargs.items()},
                )
                for rank in range(ranks)
            ]
            return collectives.judge_ranks(calls, actual)


_TRANSLATIONS = {
    name: method.__wrapped__ for name, method in vars(TorchNpu).items() if name.startswith("npu_")
}


class WrongResult(AssertionError):
    """A device's result that does not pass. `report` is None if its shape or dtype is wrong."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class _Checked:
    """The real torch_npu, with some of the results of its functions verified."""

    def __init__(
        self, model: TorchNpu, real: Any, every: int, allow_suspect: bool, save_to: Path | None
    ) -> None:
        self.judged: collections.Counter[str] = collections.Counter()
        self._calls: collections.Counter[str] = collections.Counter()
        self._model, self._real, self._every = model, real, every
        self._accepted = ("pass", "suspect") if allow_suspect else ("pass",)
        self._save_to = save_to

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(object.__getattribute__(self, "_real"), name)
        if name not in _TRANSLATIONS or name in _EXACT_FUNCTIONS:
            return attribute

        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True  # pytest then points at the caller.
            result = attribute(*args, **kwargs)
            self._calls[name] += 1
            if (self._calls[name] - 1) % self._every == 0:
                self._check(result, name, args, kwargs)
            return result

        return call

    def _check(self, result: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        __tracebackhide__ = True
        subject = f"Call {self._calls[name]} of {name}"
        try:
            inspect.signature(getattr(self._model, name)).bind(*args, **kwargs)
        except TypeError as error:  # Another release of torch_npu may have other arguments.
            warn(f"A call of {name} was not judged: {error}.")
            return
        try:
            judged = self._model._judge(result, name, args, kwargs)
        except WrongResultError as error:
            raise WrongResult(f"{subject} is wrong: {error}") from None
        except AscendError as error:
            warn(f"A call of {name} was not judged: {error}")
            return
        if judged.report.verdict in self._accepted:
            self.judged[name] += 1
            return
        message = f"{subject} does not pass.\n{judged.report}"
        if self._save_to is not None and judged.product is not None:
            try:
                self._save_to.mkdir(parents=True, exist_ok=True)
                folder = tempfile.mkdtemp(prefix=f"{name}_{self._calls[name]}_", dir=self._save_to)
                judged.save(Path(folder))
                message += f"\nTo see this again, run: ascendjax verify {shlex.quote(folder)}"
            except (AscendError, OSError) as error:
                message += f"\nThe call could not be saved: {error}"
        raise WrongResult(message, judged.report)


def _missing(name: str) -> MissingFunctionError:
    return MissingFunctionError(f"{name} is not modelled. These are: {', '.join(_TRANSLATIONS)}.")


def _is_per_rank(argument: object) -> bool:
    return isinstance(argument, list | tuple) and any(map(is_torch_tensor, argument))


def _of_rank(argument: Any, rank: int) -> Any:
    return argument[rank] if _is_per_rank(argument) else argument
