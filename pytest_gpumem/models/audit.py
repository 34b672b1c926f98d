"""What a loaded model really holds: whether it is quantized, and which weights are not."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from pytest_gpumem.data import remarks
from pytest_gpumem.data.notes import Note
from pytest_gpumem.data.sizes import format_size

if TYPE_CHECKING:
    import torch

NamedTensors = Iterable[tuple[str, "torch.Tensor"]]

_NOTABLE_SHARE = 0.1  # routers and patch embeddings are far below it, experts far above
_MOST_NAMED = 4
_SCALES = re.compile(r"scale|absmax|zero|bias$")
_NO_SURPRISE = re.compile(r"embed|lm_head|proj_out|wte|wpe|shared\.weight")


class UnquantizedWeightsWarning(UserWarning):
    """Much of a quantized model is in weights that its method leaves as they are."""


class NotQuantizedError(RuntimeError):
    """A library fell back to unquantized weights, whose figures would get a quantized name."""


def stored_bytes(tensors: NamedTensors) -> int:
    """With the scales that a quantized tensor keeps inside it."""
    return sum(part.nbytes for _, tensor in tensors for part in _parts_of(tensor))


def unquantized(tensors: NamedTensors) -> Counter[str]:
    """The bytes of each matrix that is still of 16 bits or more, with its numbers folded."""
    found: Counter[str] = Counter()
    for name, tensor in tensors:
        is_wide = tensor.is_floating_point() and tensor.element_size() > 1
        is_packed = hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "quant_state")
        if tensor.ndim > 1 and is_wide and not is_packed and not _SCALES.search(name[-20:]):
            found[re.sub(r"(?<![^.])\d+(?=\.)", "*", name)] += tensor.nbytes
    return found


def require_quantized(model: Any, quant: str, expected: Counter[str] | None) -> None:
    """`expected` has the weights that its checkpoint leaves unquantized, if that is known."""
    weights = list(model.named_parameters())
    left, total = unquantized(weights), stored_bytes(weights)
    matrices = stored_bytes((name, t) for name, t in weights if t.ndim > 1)
    is_all = left.total() >= matrices and not any(t.ndim > 1 for t in model.buffers())
    allowed = _NOTABLE_SHARE * (total - left.total())  # of what is packed, however little that is
    is_more = expected is not None and left.total() - expected.total() > allowed
    if is_all or is_more or not getattr(model, "is_quantized", False):
        raise NotQuantizedError(
            f"transformers fell back to unquantized weights for {quant}, which take "
            f"{format_size(left.total())}: {_named(left)}. It does so for fused experts, on a card "
            "that is too old, and without a package; its log may say which. Pass "
            "allow_fallback=True to measure them as they are"
        )


def report(model: Any, quant: str, count: int) -> None:
    """Note how far `model`, of `count` weights, is quantized, and warn of a surprise."""
    tensors = list(model.state_dict(keep_vars=True).items())
    tensors = list({id(tensor): (name, tensor) for name, tensor in reversed(tensors)}.values())
    tensors = [(name, tensor) for name, tensor in tensors if hasattr(tensor, "nbytes")]
    total, left = stored_bytes(tensors), unquantized(model.named_parameters())
    bits = round(8 * total / max(count, 1), 2)
    remarks.add(Note("quantized", quant=quant, bits=bits, unquantized=_named(left)))
    warn_of_surprises(type(model).__name__, left, total, stacklevel=4)


def warn_of_surprises(model: str, left: Counter[str], total: int, stacklevel: int = 3) -> None:
    """Embeddings and the output layer surprise nobody. Fused experts do."""
    left = Counter({name: size for name, size in left.items() if not _NO_SURPRISE.search(name)})
    if left.total() > _NOTABLE_SHARE * total:
        message = f"{format_size(left.total())} of this {model}'s weights stay unquantized"
        warnings.warn(f"{message}: {_named(left)}", UnquantizedWeightsWarning, stacklevel)


def watch_first_pass(model: Any, quant: str) -> None:
    """With no kernel for a format, compressed-tensors unpacks the whole model as it first runs."""
    before, left = stored_bytes(model.named_parameters()), unquantized(model.named_parameters())

    def look(module: Any, *_: object) -> None:
        hook.remove()
        if unquantized(module.named_parameters()).total() > left.total():
            after = stored_bytes(module.named_parameters())
            remarks.add(note := Note("decompressed", quant=quant, before=before, after=after))
            warnings.warn(str(note), UnquantizedWeightsWarning, stacklevel=2)

    hook = model.register_forward_hook(look)


def _parts_of(tensor: Any) -> Iterator[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _parts_of(getattr(tensor, name))
    else:
        yield tensor


def _named(sizes: Counter[str]) -> str:
    named = [f"{name} ({format_size(size)})" for name, size in sizes.most_common(_MOST_NAMED)]
    more = [f"and {len(sizes) - _MOST_NAMED} more"] * (len(sizes) > _MOST_NAMED)
    return ", ".join(named + more)
