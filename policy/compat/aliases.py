"""An import hook that gives modules, classes and functions their former names, as `table` lists them."""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType
from typing import Any

from policy.compat import table

_ALIASED = {target.partition(":")[0] for target in (*table.NAMES, *table.MEMBERS, *table.ARGUMENTS, *table.TUPLES)}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def uninstall() -> None:
    """For a process that runs only our own code, which needs no former names. Accepting them slows a verb by 4%."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in table.MODULES:
            return ModuleSpec(name, _FormerModule())
        spec = PathFinder.find_spec(name, path) if name in _ALIASED else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_alias(module: ModuleType) -> None:
                execute(module)
                _alias(module)

            spec.loader.exec_module = execute_and_alias  # type: ignore[method-assign]
        return spec


class _FormerModule(Loader):
    """Puts the successor in the former module's place, so that patching either patches both."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(table.MODULES[module.__name__])


def _alias(module: ModuleType) -> None:
    def former_name(name: str) -> Any:
        if name not in table.NAMES.get(module.__name__, {}):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return _resolve(module, table.NAMES[module.__name__][name])

    module.__getattr__ = former_name  # type: ignore[method-assign]
    for target, length in table.TUPLES.items():
        if target.startswith(f"{module.__name__}:"):
            _act_as_tuple(_resolve(module, target.partition(":")[2]), length)
    for target, renamed in table.MEMBERS.items():
        if target.startswith(f"{module.__name__}:"):
            _alias_members(_resolve(module, target.partition(":")[2]), renamed)
    for target, renamed in table.ARGUMENTS.items():
        if target.startswith(f"{module.__name__}:"):
            *path, name = target.partition(":")[2].split(".")
            owner = _resolve(module, path[0]) if path else module
            setattr(owner, name, accepting(getattr(owner, name), renamed))


def _resolve(start: object, target: str) -> Any:
    """`target` is a dotted path from `start`, or `module:path`."""
    module, _, path = target.rpartition(":")
    return attrgetter(path)(importlib.import_module(module) if module else start)


def _act_as_tuple(owner: Any, length: int) -> None:
    owner._fields = names = tuple(owner.__dataclass_fields__)[:length]
    owner.__getitem__ = lambda instance, index: attrgetter(*names)(instance)[index]
    owner.__len__ = lambda instance: length
    owner._replace = dataclasses.replace
    owner._asdict = lambda instance: dict(zip(names, instance, strict=True))


def _alias_members(owner: Any, renamed: Mapping[str, str]) -> None:
    for former, target in renamed.items():
        setattr(owner, former, _member(target))
    fields = getattr(owner, "_fields", None) or getattr(owner, "__dataclass_fields__", ())
    if arguments := {former: target for former, target in renamed.items() if target in fields}:
        for name in ("__new__", "_replace") if issubclass(owner, tuple) else ("__init__",):
            setattr(owner, name, accepting(getattr(owner, name), arguments))


def _member(target: str) -> property:
    if ":" in target:
        return property(lambda instance: _resolve(None, target)(instance))
    return property(attrgetter(target), lambda instance, value: setattr(instance, target, value))


def accepting(function: Callable[..., Any], renamed: Mapping[str, str]) -> Callable[..., Any]:
    """A former keyword wins over its successor, as `dataclasses.replace` passes both."""

    @functools.wraps(function)
    def with_former_keywords(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            kwargs |= {renamed[former]: kwargs.pop(former) for former in renamed.keys() & kwargs.keys()}
        return function(*args, **kwargs)

    with_former_keywords.former_keywords = renamed  # type: ignore[attr-defined]
    return with_former_keywords
