"""Digests of values, files and code, by which stored results are found and reused."""

from __future__ import annotations

import dis
import hashlib
import io
import json
import pickle
import sys
import sysconfig
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any


def digest(*parts: object) -> str:
    """A hash of these values, for use as a cache key."""
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


_PLAIN = {bool, bytes, dict, float, int, list, str, tuple, type(None)}
_HOLD_NO_SETTINGS = (io.IOBase, type(threading.Lock()), type(threading.RLock()))
_CODE_PARTS = ("code", "consts", "names", "varnames", "argcount", "flags", "exceptiontable")


def fingerprint(thing: object) -> str:
    """A hash of a user's regressor or function that changes only if its values or code do.

    It covers the user's code as it is loaded, the globals that this uses, the files of the user's
    modules and all that those import. An installed library contributes only its version.
    """
    digest = hashlib.blake2b(digest_size=16)
    pickler = _ContentPickler(SimpleNamespace(write=digest.update))
    try:
        pickler.dump(thing)
        pickler.dump((sorted(pickler.files.values()), set(map(_version, pickler.libraries))))
    except Exception:  # Pickling runs other people's code, which may raise anything.
        return uuid.uuid4().hex  # There is no telling whether it changed, so reuse nothing.
    return digest.hexdigest()


class _ContentPickler(pickle.Pickler):
    """Pickles code by its content, not by its name. The output is only hashed, never loaded."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # No memo, so it does not matter whether equal values are one object.
        self.files: dict[str, bytes] = {}
        self.libraries: set[str] = set()
        self._seen: dict[int, tuple[int, object]] = {}

    def persistent_id(self, thing: Any) -> object:
        """A value to pickle in place of `thing`, or None to pickle it as usual."""
        if type(thing) in _PLAIN:
            return None
        if id(thing) in self._seen:
            return "seen", self._seen[id(thing)][0]
        if hasattr(thing, "__dict__"):  # Only such objects can be part of a cycle.
            self._seen[id(thing)] = len(self._seen), thing
        match thing:
            case set() | frozenset():
                return "set", sorted(map(fingerprint, thing))
            case CodeType():
                return [getattr(thing, f"co_{part}") for part in _CODE_PARTS]
            case FunctionType():
                return self._function(thing)
            case type():
                return self._class(thing)
            case ModuleType():
                self._is_users(vars(thing))
                return "module", thing.__name__
            case CellType():
                with suppress(ValueError):
                    return "cell", thing.cell_contents
                return "empty cell"
            case MethodType():
                return "method", thing.__func__, thing.__self__
            case property():
                return "property", thing.fget, thing.fset
            case cached_property():
                return "property", thing.func
        if isinstance(thing, _HOLD_NO_SETTINGS):
            return type(thing).__name__
        # Numba's functions pickle differently each time, and functools' cached ones by name alone.
        wraps = hasattr(type(thing), "inspect_llvm") or hasattr(type(thing), "cache_info")
        if wraps or isinstance(thing, staticmethod | classmethod):
            return type(thing), thing.__wrapped__
        return None

    def _function(self, function: FunctionType) -> object:
        code, scope = function.__code__, function.__globals__
        given = function.__closure__, function.__defaults__, function.__kwdefaults__
        if not self._is_users(scope):
            return scope["__name__"], code.co_qualname, "<" in code.co_qualname and given
        self._follow_imports(code, scope.get("__package__"))
        names = {name for part in _code_objects(code) for name in part.co_names}
        loaded = {step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"}
        used = {name: scope[name] for name in sorted(loaded & scope.keys())}
        return code, given, vars(function), used, self._attributes(used, names, set())

    def _attributes(self, values: Mapping[str, Any], names: set[str], seen: set[int]) -> list[Any]:
        """The attributes with these `names` in any of the user's modules among `values`."""
        reached: list[Any] = []
        for value in values.values():
            if isinstance(value, ModuleType) and id(value) not in seen:
                seen.add(id(value))
                if self._is_users(scope := vars(value)):
                    used = {name: scope[name] for name in sorted(names & scope.keys())}
                    reached += [used, *self._attributes(used, names, seen)]
        return reached

    def _class(self, kind: type) -> object:
        module = sys.modules.get(kind.__module__)
        if module and not self._is_users(vars(module)):
            return kind.__module__, kind.__qualname__
        # Python and libraries store bookkeeping on a class, some of it only once it is used.
        body = {
            name: value
            for name, value in vars(kind).items()
            if name != "_abc_impl" and (callable(value) or not name.startswith("__"))
        }
        return kind.__qualname__, kind.__bases__, body

    def _is_users(self, scope: Mapping[str, Any]) -> bool:
        """Whether these globals are the user's own code. Also records their file or library."""
        name = scope.get("__name__", "__main__")
        if name == "__main__":
            return True  # Its file is left out: the rest of a script or notebook is irrelevant.
        return self._record_module(name, scope.get("__file__"), scope.get("__package__"))

    def _record_module(self, module: str, file: str | None, package: str | None) -> bool:
        top = module.partition(".")[0]
        if _is_installed(top, file):
            self.libraries.add(top)
            return False
        if file and file not in self.files and Path(file).is_file():
            self.files[file] = source = Path(file).read_bytes()
            with suppress(SyntaxError, ValueError):  # a compiled extension, say
                self._follow_imports(compile(source, file, "exec"), package)
        return True

    def _follow_imports(self, code: CodeType, package: str | None) -> None:
        """Record every module that the code imports, even in functions that have not run yet."""
        for name in _imported(code, package):
            for module, spec in _specs(name):
                parent = module if spec.submodule_search_locations else module.rpartition(".")[0]
                if not self._record_module(module, spec.origin, parent):
                    break


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    steps = (step for part in _code_objects(code) for step in dis.get_instructions(part))
    return [step for step in steps if step.opname != "EXTENDED_ARG"]


def _imported(code: CodeType, package: str | None) -> Iterator[str]:
    """The names that its import statements ask for, each of which may be a module."""
    steps = _instructions(code)
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            module = resolve_name("." * level.argval + step.argval, package)
            yield from [f"{module}.{member}" for member in members.argval or ()] or [module]


def _specs(name: str) -> Iterator[tuple[str, ModuleSpec]]:
    """The packages above a module and then the module, as far as they exist. Imports nothing."""
    module, *below = name.split(".")
    loaded = sys.modules.get(module)
    spec = getattr(loaded, "__spec__", None) if loaded else find_spec(module)
    while spec and module != "__main__":
        folders = list(spec.submodule_search_locations or ())
        yield module, spec
        if not below:
            return
        module += f".{below[0]}"
        spec = PathFinder.find_spec(below.pop(0), folders)


def _is_installed(top: str, file: str | None) -> bool:
    if file in (None, "built-in", "frozen"):
        return top in sys.stdlib_module_names
    path = Path(str(file))
    in_python = path.is_relative_to(sysconfig.get_path("stdlib"))
    return (
        top == "svdstack" or in_python or bool({"site-packages", "dist-packages"} & {*path.parts})
    )


@cache
def _version(top: str) -> str:
    if top in sys.stdlib_module_names:
        return "Python {}.{}".format(*sys.version_info)
    with suppress(metadata.PackageNotFoundError):
        return f"{top} {metadata.version(top)}"
    return f"{top} {sorted(map(metadata.version, _distributions().get(top, ())))}"


_distributions = cache(metadata.packages_distributions)
