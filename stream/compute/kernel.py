"""The subset of Python that kernels are written in.

A kernel is a function of one element's indices (batch, row, column), and of arrays and scalars:

    @kernel
    def add_frame(b: int, y: int, x: int, sums: Array, frames: Array) -> None:
        sums[b, y, x] += i32(frames[b, y, x])

It may call `@inline` functions, `min`, `max`, `abs`, `range`, the casts below, and NumPy ufuncs
imported by name (`from numpy import floor, sqrt`). These rules make Numba and CuPy agree:

- Cast every 8- or 16-bit load before using it: CuPy would add 200 and 100 to 44.
- Indices are never negative. There are no bounds checks.
- Float literals and constants are float32. Cast an integer before combining it with a float, or
  the CPU promotes both to float64. Float sums may be reordered; use integers for exact results.
- A local keeps the type of its first value. There are no local arrays, chained comparisons or
  annotated locals. `and` and `or` may evaluate both operands. A function can return a tuple, but
  not take one.
- An output array is passed only once, and no element is written by two invocations.
"""

import ast
import inspect
import linecache
import textwrap
from collections.abc import Callable
from typing import Any, cast

import numpy as np

Array = Any  # a NumPy or a CuPy array, depending on the device

f32: Any = np.float32
f64: Any = np.float64
i32: Any = np.int32
i64: Any = np.int64
u8: Any = np.uint8


class Kernel:
    """A function whose source a device compiles. The interpreter never runs it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = function.__name__

    def parse_definition(self) -> ast.FunctionDef:
        """Return the function's syntax tree, without decorator, docstring and annotations."""
        module = ast.parse(textwrap.dedent(inspect.getsource(self.function)))
        definition = cast(ast.FunctionDef, module.body[0])
        definition.decorator_list, definition.returns = [], None
        for argument in definition.args.args:
            argument.annotation = None
        if ast.get_docstring(definition):
            del definition.body[0]
        return definition

    def get_free_variables(self) -> dict[str, Any]:
        """Return the builtins, globals and closure variables in use, with floats as float32."""
        closure = inspect.getclosurevars(self.function)
        variables = {**closure.builtins, **closure.globals, **closure.nonlocals}
        return {
            name: f32(value) if type(value) is float else value for name, value in variables.items()
        }

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


class NarrowKernel(Kernel):
    """A kernel that multiplies 8- and 16-bit integers, and accumulates in 32 bits."""


class InlineFunction(Kernel):
    """A function that kernels call."""


def kernel(function: Callable[..., None]) -> Kernel:
    """Decorate a function of (b, y, x, ...) as a kernel, for `Device.launch`."""
    return Kernel(function)


def narrow_kernel(function: Callable[..., None]) -> Kernel:
    """Like `kernel`, but the CPU's SIMD lane count follows the narrowest type, not the widest."""
    return NarrowKernel(function)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function that only kernels call."""
    return cast(Function, InlineFunction(function))


def define_function(source: str, namespace: dict[str, Any], *, label: str) -> Any:
    """Execute the single function definition in `source`, with `namespace` as its globals.

    `source` is registered in `linecache` under `label`, because CuPy reads it with `inspect`.
    """
    filename = f"<{label}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    definitions: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), {"__name__": __name__, **namespace}, definitions)
    (function,) = definitions.values()
    return function
