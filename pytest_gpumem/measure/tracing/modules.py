"""Names modules by their place in a model, and keeps none of them alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch.nn import Module

# The attributes under which torch's wrappers keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@dataclass(eq=False)
class Place:
    """It outlives its module, since a layer's weights are made before the layer has a parent."""

    module: weakref.ref[Module]
    class_name: str
    parent: Place | None = None
    name: str = ""

    def put_under(self, parent: Place, name: str) -> None:
        self.parent, self.name = parent, name
        if name in _WRAPPED:
            parent.class_name = self.class_name

    def lineage(self) -> Iterator[Place]:
        place: Place | None = self
        while place:
            yield place
            place = place.parent

    def path(self) -> str:
        """As `named_modules` gives it, with numbers folded. The root goes by its class."""
        names, root = [], ""
        for place in reversed(list(self.lineage())):
            if place.parent and place.name not in _WRAPPED:
                names.append("*" if place.name.isdigit() else place.name)
            elif not names:
                root = place.class_name
        return ".".join(names if names and names[0] != "*" else [root, *names])


class ModuleTree:
    def __init__(self) -> None:
        self._places: dict[int, Place] = {}  # by id, since a module need not be hashable
        self._in_use: dict[int, Place] = {}

    def place_of(self, module: Module) -> Place:
        key = id(module)
        if (place := self._places.get(key)) is None:
            reference = weakref.ref(module, lambda _: self._forget(key))
            place = self._places[key] = Place(reference, type(module).__name__)
        return place

    def use(self, module: Module) -> Place:
        place = self._in_use[id(module)] = self.place_of(module)
        return place

    def in_use(self) -> list[Place]:
        return list(self._in_use.values())

    def end_use(self) -> None:
        self._in_use.clear()

    def attach(self, parent: Module, name: str, child: Module) -> None:
        """A module that two others share stays with the first."""
        above, place = self.place_of(parent), self.place_of(child)
        if not (place.parent and place.parent.module() is not None) and (
            place not in above.lineage()
        ):
            place.put_under(above, name)

    def survey(self, module: Module) -> list[Place]:
        """Place every module of the model that `module` is part of, however it was put together."""
        root = self.place_of(module)
        while root.parent and (above := root.parent.module()) is not None:
            if not any(child is module for _, child in above._modules.items()):
                break
            root, module = root.parent, above
        root.parent = None
        found: dict[Place, None] = {}  # an ordered set

        def descend(parent: Module) -> None:
            place = self.use(parent)
            found[place] = None
            for name, child in list(parent._modules.items()):
                if isinstance(child, Module) and (below := self.place_of(child)) not in found:
                    below.put_under(place, name)
                    descend(child)

        descend(module)
        return list(found)

    def _forget(self, key: int) -> None:
        self._places.pop(key, None)
        self._in_use.pop(key, None)
