"""What an engine compiled in this process, which would keep its weights and CUDA graphs alive."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from pytest_gpumem.servers.internals import VLLM


@dataclass(frozen=True)
class Compiled:
    functions: set[tuple[ModuleType, str]]
    """Dynamo keeps each in a global of the module that it traced."""
    graph_holders: weakref.WeakSet[Any]

    @classmethod
    def so_far(cls) -> Compiled:
        functions = {
            (module, name)
            for module in list(sys.modules.values())
            if issubclass(type(module), ModuleType)
            for name, value in list(vars(module).items())
            # Only vLLM's own have this attribute. Later engines reuse the others.
            if str(name).startswith("__compiled_fn_") and hasattr(value, "optimized_call")
        }
        graphs = sys.modules.get("vllm.compilation.cuda_graph")
        holders = VLLM.read(graphs, "CUDAGraphWrapper._all_instances") if graphs else ()
        return cls(functions, weakref.WeakSet(holders))

    def since(self, earlier: Compiled) -> Compiled:
        holders = weakref.WeakSet(self.graph_holders - earlier.graph_holders)
        return Compiled(self.functions - earlier.functions, holders)

    def drop(self) -> None:
        for module, name in self.functions:
            vars(module).pop(name, None)
        for holder in self.graph_holders:
            VLLM.read(holder, "clear_graphs")()
