"""Modules that hold others."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from rabbet.base.arguments import as_int
from rabbet.base.errors import BoundsError
from rabbet.nn.module import Module, checked_module
from rabbet.nn.parameter import Parameter


def _as_parameter(value: Any) -> Parameter:
    return value if isinstance(value, Parameter) else Parameter(value)


class _Keyed(Module):
    """The items are attributes, in order, so that jit watches them as it does any other."""

    _kind: Any = Module
    _checked: Any = staticmethod(checked_module)

    def _items(self) -> dict[str, Any]:
        return {key: item for key, item in vars(self).items() if isinstance(item, self._kind)}

    def __len__(self) -> int:
        return len(self._items())

    def _put(self, key: str, item: Any) -> None:
        self._register(key, self._checked(item))

    def _replace(self, items: Mapping[str, Any]) -> None:
        checked = {key: self._checked(item) for key, item in items.items()}
        for key in self._items():
            delattr(self, key)
        for key, item in checked.items():
            self._put(key, item)


class _Listed(_Keyed):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._items().values())

    def _key(self, index: Any) -> str:
        keys, position = list(self._items()), as_int(index, "the index")
        if not -len(keys) <= position < len(keys):
            raise BoundsError(f"index {position} is out of range for {len(keys)} items")
        return keys[position]

    def _renumber(self, items: Iterable[Any]) -> None:
        self._replace({str(position): item for position, item in enumerate(items)})

    def _part(self, items: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._part(dict(list(self._items().items())[index]))
        return getattr(self, self._key(index))

    def __setitem__(self, index: Any, item: Any) -> None:
        self._put(self._key(index), item)

    def __delitem__(self, index: Any) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def __add__(self, items: Iterable[Any]) -> Any:
        return self._part({str(position): item for position, item in enumerate([*self, *items])})

    def append(self, item: Any) -> Self:
        """Add an item at the end."""
        return self.extend([item])

    def extend(self, items: Iterable[Any]) -> Self:
        """Add items at the end."""
        number = len(self)
        for item in [self._checked(item) for item in items]:
            while str(number) in vars(self):  # a slice keeps the numbers that it had
                number += 1
            self._put(str(number), item)
        return self

    def insert(self, index: int, item: Any) -> Self:
        """Add an item before a position, and number the items afresh."""
        items = list(self)
        items.insert(index, item)
        self._renumber(items)
        return self

    def pop(self, index: Any = -1) -> Any:
        """Remove an item and return it, and number the rest afresh."""
        item = self[index]
        del self[index]
        return item


class Sequential(_Listed):
    """Layers that run one after another. Give them in order, or as one dict of named ones."""

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            self._replace(layers[0])
        else:
            self.extend(layers)

    def _part(self, items: dict[str, Any]) -> "Sequential":
        return Sequential(items)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input


class ModuleList(_Listed):
    """A list of Modules, named 0, 1 and so on."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _part(self, items: dict[str, Any]) -> "ModuleList":
        return ModuleList(items.values())


class ParameterList(_Listed):
    """A list of Parameters, named 0, 1 and so on. Arrays put in it become Parameters."""

    _kind, _checked = Parameter, staticmethod(_as_parameter)

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def _part(self, items: dict[str, Any]) -> "ParameterList":
        return ParameterList(items.values())


class _Named(_Keyed):
    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, key: object) -> bool:
        return key in self._items()

    def keys(self) -> KeysView[str]:
        """The names, in the order that they were added."""
        return self._items().keys()

    def values(self) -> ValuesView[Any]:
        """The items."""
        return self._items().values()

    def items(self) -> ItemsView[str, Any]:
        """The names with their items."""
        return self._items().items()

    def update(self, items: Any) -> None:
        """Add or replace items, from a mapping or from pairs."""
        for key, item in dict(items).items():
            self._put(key, item)

    def pop(self, key: str) -> Any:
        """Remove an item and return it."""
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        """Remove every item."""
        self._replace({})


class ModuleDict(_Named):
    """Modules by name."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterDict(_Named):
    """Parameters by name. Arrays put in it become Parameters."""

    _kind, _checked = Parameter, staticmethod(_as_parameter)

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)
