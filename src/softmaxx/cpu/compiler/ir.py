"""Collects the LLVM IR of the program being traced, as text. That is several times faster than llvmlite.ir."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from softmaxx.cpu.compiler.isa import InstructionSet


class Emitter:
    def start_program(self, isa: "InstructionSet") -> None:
        self.isa = isa
        self.definitions: dict[str, str] = {}  # the text of each function or table, by name
        self.function_names: dict[Callable[..., object], str] = {}
        self._numbers = itertools.count()
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, str] = {}  # the results of pure instructions that dominate this point

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def instruction(self, text: str) -> str:
        """Returns the name of its result."""
        name = self.new_name("%v")
        self._lines.append(f"{name} = {text}")
        return name

    def pure(self, text: str) -> str:
        """An instruction that always gives the same result, so an earlier one is reused. It saves an LLVM pass."""
        if text not in self._known:
            self._known[text] = self.instruction(text)
        return self._known[text]

    def alloca(self, text: str) -> str:
        name = self.new_name("%v")
        self._allocas.append(f"{name} = alloca {text}")
        return name

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For code that may not run: what it computes cannot be reused after it."""
        outer, self._known = self._known, self._known.copy()
        yield
        self._known = outer

    @contextlib.contextmanager
    def function(self, name: str, header: str) -> Iterator[None]:
        """It may start while another is being traced."""
        outer = self._allocas, self._lines, self._known
        self._allocas, self._lines, self._known = [], [], {}
        yield
        self.definitions[name] = "\n".join([f"{header} {{", *self._allocas, *self._lines, "}"])
        self._allocas, self._lines, self._known = outer


emit = Emitter()  # one is enough, as compiling holds a lock
