"""Translation of a kernel to a `cupyx.jit` kernel. It requires CuPy, but no GPU."""

import ast
import warnings
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupyx import jit

from .kernel import Kernel, define_function

ENTRY_TEMPLATE = """\
def {name}(row_count, column_count, {arguments}):
    index = i32(jit.blockIdx.x * jit.blockDim.x + jit.threadIdx.x)
    if index < row_count * column_count:
        y = i32(u32(index) // u32(column_count))
        body(i32(jit.blockIdx.y), y, index - y * column_count, {arguments})
"""


def create_entry_function(kernel: Kernel) -> Any:
    """Create the `__global__` function: one thread per (y, x), and one grid row per b."""
    argument_count = kernel.function.__code__.co_argcount - 3  # after b, y and x
    arguments = ", ".join(f"a{index}" for index in range(argument_count))
    source = ENTRY_TEMPLATE.format(name=kernel.name, arguments=arguments)
    namespace = {
        "jit": jit,
        "i32": np.int32,
        "u32": np.uint32,
        "body": _get_device_function(kernel),
    }
    label = f"{kernel.function.__module__}.{kernel.name} entry"
    return define_function(source, namespace, label=label)


@cache
def get_raw_kernel(kernel: Kernel) -> Any:
    """Return a callable of (grid, block, (row_count, column_count, *arguments))."""
    return _apply_jit(create_entry_function(kernel), is_device_function=False)


@cache
def _get_device_function(kernel: Kernel) -> Any:
    """Translate the kernel's body, and its callees, to `__device__` functions."""
    namespace = kernel.get_free_variables()
    for name, value in namespace.items():
        if isinstance(value, Kernel):
            namespace[name] = _get_device_function(value)
        elif isinstance(value, np.ufunc) or value is abs:
            namespace[name] = getattr(cupy, value.__name__)
    label = f"{kernel.function.__module__}.{kernel.name} on CUDA"
    function = define_function(_mangle_local_names(kernel), namespace, label=label)
    return _apply_jit(function, is_device_function=True)


def _mangle_local_names(kernel: Kernel) -> str:
    """Return the kernel's source with a suffix on each local variable.

    CuPy copies names into C++, where one such as `new` is a keyword.
    """
    definition, local_names = kernel.parse_definition(), kernel.function.__code__.co_varnames
    for node in ast.walk(definition):
        if isinstance(node, ast.arg):
            node.arg += "_"
        elif isinstance(node, ast.Name) and node.id in local_names:
            node.id += "_"
    return ast.unparse(definition)


def _apply_jit(function: Any, *, is_device_function: bool) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # "experimental"
        return jit.rawkernel(device=is_device_function)(function)
