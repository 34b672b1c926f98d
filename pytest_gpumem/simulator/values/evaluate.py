"""Give an operator's outputs their values, or set them unknown, once torch has allocated them."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import aliases, events, offload, references, routing, unknowns
from .aliases import map_leaves, storage_address, tensors_in
from .budget import SMALL, budget
from .operators import Arguments, Operator

_HALVES = (torch.float16, torch.bfloat16)
# TypeError, KeyError and AttributeError come from a reference that another torch has outgrown.
_FAILURES = (RuntimeError, ValueError, LookupError, TypeError, AttributeError)
# CUDA reports these from inside a kernel, so torch's native code has not raised them.
_FAULTS_IN_THE_DATA = re.compile(
    r"out of (bounds|range)|invalid (index|multinomial)|probability tensor|between 0 and 1"
    r"|must be (smaller than|non-negative)|non-negative|can not be negative",
    re.IGNORECASE,
)
# Zeros would otherwise match an end-of-sequence token of 0, and stop generate() at once.
_NEVER_GUESSED = {"isin"}
_LARGEST_ROUTED = 512 * SMALL  # a one-hot mask of 65,536 tokens, for 8 of 128 experts


class Call:
    """One call of an operator, after its native CUDA code has run."""

    def __init__(self, op: Operator, arguments: Arguments, result: Any, seed: int | None) -> None:
        self.op = op
        self.arguments = arguments
        self.result = result
        self.seed = seed
        self.target_names = op.targets(arguments)
        self.inputs = tensors_in([arguments[name] for name in op.read])
        self.targets = tensors_in([arguments[name] for name in self.target_names])
        # Some operators hand back an argument although their schema does not say so.
        given = set(map(storage_address, self.inputs + self.targets))
        self.fresh = [
            t for t in tensors_in(result) if t.numel() and storage_address(t) not in given
        ]

    def settle(self) -> None:
        op, outputs = self.op, self.fresh + self.targets
        for tensor in self.fresh:
            unknowns.forget(tensor)
        largest = max((tensor.nbytes for tensor in self.inputs + outputs), default=0)
        if op.name == "copy_" and not self.targets[0].is_cuda:
            self._download()
        elif self._is_upload() and offload.holds_skipped_values(self.inputs[0]):
            self.skip()
        elif any(map(unknowns.is_unknown, self.inputs)):
            self._guess_or_skip(largest)
        elif largest <= SMALL:
            self._compute()
        elif not self._affordable(largest):
            self.skip()
        elif not (op.is_fill and self._defer()):
            self._compute()
        if op.name == "topk":
            self._route()

    def skip(self, *, guessed: bool = False, routed: bool = False) -> None:
        events.record(events.VALUES_SKIPPED)
        for tensor in self.fresh:
            unknowns.set_unknown(tensor, fresh=True, guessed=guessed, routed=routed)
        for tensor in self.targets:
            unknowns.set_unknown(tensor, fresh=False, guessed=guessed, routed=routed)
            if not tensor.is_cuda:  # as when `_foreach_copy_` offloads
                events.record_read(unknown=True)

    def _affordable(self, largest: int) -> bool:
        if self._is_upload() and not budget.allows_upload(self.inputs[0]):
            return False
        return budget.allows(largest, self.op.flops(self.arguments, self.fresh + self.targets))

    def _is_upload(self) -> bool:
        return self.op.name == "copy_" and bool(self.inputs) and not self.inputs[0].is_cuda

    def _download(self) -> None:
        (source,) = self.inputs
        events.record_read(unknown=unknowns.is_unknown(source))
        if unknowns.is_junk(source):
            offload.receive_zeros(self.targets[0])
        else:
            self.targets[0].copy_(unknowns.current_values(source))

    def _guess_or_skip(self, largest: int) -> None:
        routed = any(map(unknowns.is_routed, self.inputs))
        guessed = self.op.name not in _NEVER_GUESSED and (
            self._steers_program(largest, routed) or self._follows_from_guesses(largest)
        )
        if guessed:
            try:
                for tensor in filter(unknowns.is_junk, self.targets):
                    aliases.on_host(tensor).zero_()
                self._evaluate(self._host_arguments())
            except _FAILURES:  # zeros are not valid everywhere
                guessed = False
        self.skip(guessed=guessed, routed=routed)

    def _steers_program(self, largest: int, routed: bool) -> bool:
        """Tokens, masks and stopping criteria are worked out even from junk, read as zeros."""
        outputs = self.fresh + self.targets
        return (
            bool(outputs)
            and self.op.overload.namespace == "aten"
            and not any(tensor.is_floating_point() or tensor.is_complex() for tensor in outputs)
            and largest <= (_LARGEST_ROUTED if routed else SMALL)
        )

    def _follows_from_guesses(self, largest: int) -> bool:
        """As a small model's loss does, from weights that absent ranks would have sent."""
        if any(map(unknowns.is_junk, self.inputs)):
            return False
        return largest <= SMALL or self._affordable(largest)

    def _route(self) -> None:
        scores, (_, chosen) = self.arguments["self"], self.result
        if not routing.may_be_routing(scores, self.arguments["k"], self.arguments["dim"]):
            return
        if unknowns.is_unknown(chosen):
            routing.choose(aliases.on_host(chosen), scores.shape[-1])
            unknowns.set_unknown(chosen, fresh=True, guessed=True, routed=True)
        # Zero weights give ties, which may be broken in any way.
        elif chosen.numel() > chosen.shape[-1] and torch.equal(*aliases.on_host(scores).aminmax()):
            routing.choose(aliases.on_host(chosen), scores.shape[-1])

    def _defer(self) -> bool:
        (target,) = self.targets
        unknowns.prepare_overwrite(target)
        arguments = {**self.arguments, "self": aliases.on_host(target)}
        fill = partial(_call_on_host, self.op, arguments, self.seed)
        deferred = unknowns.defer(target, fill)
        if deferred and self.op.is_random:
            budget.count_random_fill(storage_address(target))
        return deferred

    def _compute(self) -> None:
        # Inputs first: in `mul(x, 2, out=x)`, overwriting x would drop the fill that it waits for.
        for tensor in self.inputs:
            unknowns.carry_out_fill(tensor)
        for tensor in tensors_in([self.arguments[name] for name in self.op.overwritten]):
            unknowns.prepare_overwrite(tensor)
        try:
            self._evaluate(self._host_arguments())
        except _FAILURES as error:
            if self.op.name == "_assert_async" or _FAULTS_IN_THE_DATA.search(str(error)):
                raise
            events.record_not_computed(self.op.name)
            self.skip()

    def _host_arguments(self) -> Arguments:
        def convert(read: Callable[[torch.Tensor], torch.Tensor], value: object) -> object:
            if isinstance(value, torch.Tensor):
                return read(value)
            return aliases.CPU if isinstance(value, torch.device) else value

        as_target = partial(convert, unknowns.current_values)
        as_input = partial(convert, unknowns.readable_values)
        return {
            name: map_leaves(as_target if name in self.target_names else as_input, value)
            for name, value in self.arguments.items()
        }

    def _evaluate(self, arguments: Arguments) -> None:
        if self.op.is_widened:
            values = self._evaluate_in_fp32(arguments)
        else:
            try:
                values = _call_on_host(self.op, arguments, self.seed)
            except NotImplementedError:  # the CPU has fewer half-precision kernels
                values = self._evaluate_in_fp32(arguments)
        if self.fresh:
            self._store(self.result, values)

    def _evaluate_in_fp32(self, arguments: Arguments) -> Any:
        wide = map_leaves(_widen, arguments)
        values = _call_on_host(self.op, wide, self.seed)
        for name in self.target_names:
            for target, value in zip(
                tensors_in(arguments[name]), tensors_in(wide[name]), strict=True
            ):
                if target is not value:
                    target.copy_(value)
        return values

    def _store(self, output: Any, value: Any) -> None:
        if isinstance(output, (list, tuple)):
            values = list(value) if isinstance(value, (list, tuple)) else [value]
            for index, item in enumerate(output):
                self._store(item, values[index] if index < len(values) else None)
        elif any(output is tensor for tensor in self.fresh):
            alias = aliases.on_host(output)
            if value is None or not value.numel():
                # Scratch space for the CUDA backward pass, which the CPU's does without.
                if output.is_cuda and output.nbytes <= SMALL:
                    alias.zero_()
            elif value.shape == alias.shape:
                alias.copy_(value)
            else:
                alias.copy_(value.reshape(alias.shape))


def _widen(value: object) -> object:
    if isinstance(value, torch.Tensor):
        if value.dtype in _HALVES:
            return value.float()
        return value.to(torch.complex64) if value.dtype == torch.complex32 else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def _call_on_host(op: Operator, arguments: Arguments, seed: int | None) -> Any:
    if op.reference:
        return op.reference(references.Context(op.overload, seed), **arguments)
    if op.takes_generator:
        arguments = {**arguments, "generator": references.Context(op.overload, seed).generator()}
    return references.call(op.overload, arguments)
