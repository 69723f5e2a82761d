"""A user's function, named as `file.py:function` or `module:function`. A file's text travels with it."""

import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from contour_rl.data.errors import UserError


@dataclass(frozen=True)
class Code:
    where: str
    """A file or a module. It is empty for a built-in."""
    name: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.where}:{self.name}" if self.where else self.name

    @classmethod
    def named(cls, text: str) -> "Code":
        """A module in the working directory is taken as a file, so that it reaches every node."""
        where, _, name = text.rpartition(":")
        file = Path(where if where.endswith(".py") else f"{where}.py").expanduser()
        return cls(str(file.resolve()) if where.endswith(".py") or file.is_file() else where, name)

    @property
    def is_file(self) -> bool:
        return self.where.endswith(".py")

    def captured(self) -> "Code":
        """With its source as it is now."""
        if not self.where:
            return self
        try:
            origin = self.where if self.is_file else getattr(find_spec(self.where), "origin", None)
            if origin is None:
                raise UserError(f"{self}: there is no such file or module")
            source = decode_source(Path(origin).read_bytes()) if origin.endswith(".py") else ""
            compile(source, origin, "exec")
        except (OSError, ImportError, ValueError, SyntaxError) as error:
            raise UserError(f"{self} can't be read: {getattr(error, 'strerror', None) or error}") from None
        return replace(self, source=source)

    def load(self) -> Callable[..., Any]:
        """Run its file. A class is set up, and its instance is what gets called."""
        module = self._run_file() if self.is_file else import_module(self.where)
        if not callable(found := getattr(module, self.name, None)):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise UserError(f"{self.where} has no function or class {self.name}; it has {', '.join(own) or 'none'}")
        return found() if isinstance(found, type) else found

    def _run_file(self) -> ModuleType:
        """Tracebacks show the text that ran, whatever has become of the file."""
        linecache.cache[self.where] = (len(self.source), None, self.source.splitlines(keepends=True), self.where)
        sys.path.append(str(Path(self.where).parent))
        module = ModuleType(f"user_code_{len(sys.modules)}")
        sys.modules[module.__name__] = module
        module.__file__ = self.where
        exec(compile(self.source, self.where, "exec"), vars(module))
        return module
