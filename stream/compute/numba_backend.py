"""Compilation of kernels for the CPU. This is the only module that imports Numba.

It depends on Numba's internals, so pyproject.toml bounds Numba's version. It has four parts:

- a disk cache that, unlike `cache=True`, treats every failure as a cache miss;
- a dispatcher that compiles fewer signatures, and defers signals while it compiles;
- the translation of a kernel to a vectorized loop;
- recorded launch sequences, the CPU's counterpart of CUDA graphs.
"""

import ast
import hashlib
import logging
import pickle
import platform
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from llvmlite.binding import set_option
from numba import types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock as global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic, register_jitable

from flowprofile.stream.process import defer_signals

from .device import Launch
from .kernel import Kernel, NarrowKernel, define_function

log = logging.getLogger(__name__)

ARITHMETIC_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",  # no branch for division by zero
    "fastmath": {"contract", "ninf", "nnan", "nsz", "reassoc"},
}
KERNEL_OPTIONS = {**ARITHMETIC_OPTIONS, "_nrt": False}  # no reference counting in the inner loop

LOOP_SOURCE = """\
def loop(count, rows, columns, *arguments):
    for b in range(count):
        for y in range(rows):
            for x in range(columns):
                body(b, y, x, *arguments)
"""

# A row of a launch table holds the entry point's address, the row count and the column count,
# followed by each argument's address and shape.
FIRST_ARGUMENT_COLUMN = 3
# An entry point takes the batch size and its table row twice: as integers and as pointers.
ENTRY_SIGNATURE = types.void(types.intp, types.CPointer(types.intp), types.CPointer(types.voidptr))


# Disk cache


def enable_disk_cache(numba_function: Any) -> Any:
    """Attach a disk cache to a dispatcher or `CFunc` that is not compiled yet, and return it."""
    try:
        numba_function._cache = _FaultTolerantCache(numba_function.__wrapped__)
    except RuntimeError:  # Numba has tried NUMBA_CACHE_DIR, __pycache__ and the user's cache
        _warn_cache_unavailable("no writable directory")
    return numba_function


class _FaultTolerantCache(FunctionCache):
    """A failed load is a cache miss, and the following save overwrites the invalid file."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _ChecksummedCacheFile(
            self.cache_path, self._impl.filename_base, source_stamp
        )

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception as error:  # unpickling corrupt data can raise any exception
            log.debug("cannot load %s from the kernel cache: %r", self._impl.filename_base, error)
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except OSError as error:
            _warn_cache_unavailable(error.strerror)


class _ChecksummedCacheFile(IndexDataCacheFile):
    """Stores a checksum with each data file, because LLVM executes corrupt machine code unchecked.

    The checksum also covers the key and the source. An index can name the data of another
    signature or of older code: after a failed save, or when two processes save concurrently.
    """

    def load(self, key: Any) -> Any:
        if (entry := super().load(key)) is None:
            return None
        checksum, payload = entry
        if checksum != self._compute_checksum(key, payload):
            raise ValueError("checksum mismatch")
        return pickle.loads(payload)

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump(data)
        entry = self._compute_checksum(key, payload), payload
        try:
            super().save(key, entry)
        except Exception:  # the index may be corrupt: retry with an empty one
            self.flush()
            super().save(key, entry)

    def _compute_checksum(self, key: Any, payload: bytes) -> bytes:
        identity = repr((self._version, self._source_stamp, key))
        return hashlib.sha256(identity.encode() + payload).digest()


@cache
def _warn_cache_unavailable(cause: str) -> None:
    """Log once per `cause`."""
    log.warning(
        "Compiled kernels cannot be cached (%s), so every run compiles them. "
        "Set NUMBA_CACHE_DIR to a writable directory.",
        cause,
    )


def _define_cacheable_function(
    source: str, namespace: dict[str, Any], *, name: str, fingerprint: str
) -> Any:
    """Define a generated function that the disk cache accepts and invalidates correctly.

    The cache is keyed by a function's name and source file, and would miss an edit to a callee.
    So the function is attributed to this file, and its name includes a hash of `fingerprint`.
    """
    function = define_function(source, namespace, label=name)
    function.__code__ = function.__code__.replace(co_filename=__file__)
    digest = hashlib.sha256((source + fingerprint).encode()).hexdigest()
    function.__qualname__ = f"{name}_{digest[:16]}"
    return function


# Dispatcher


def create_dispatcher(
    function: Callable[..., Any], *, pipeline_class: type = Compiler, **options: Any
) -> Any:
    """Like `numba.njit` with `nogil` and the disk cache, for a function that Python calls."""
    target_options = {"nopython": True, "nogil": True, **options}
    return enable_disk_cache(
        _Dispatcher(function, targetoptions=target_options, pipeline_class=pipeline_class)
    )


class _Dispatcher(CPUDispatcher):
    """Runs the same machine code for read-only and writable arrays.

    Numba would compile each combination separately, and a warm-up would have to cover them all.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._aliases: dict[tuple[Any, ...], object] = {}

    def compile(self, signature: tuple[Any, ...]) -> Any:
        writable = tuple(map(_make_writable, signature))
        if writable not in self.overloads:
            with defer_signals():
                super().compile(writable)
        entry_point = self.overloads[writable].entry_point
        # `setdefault` is atomic. A signature that two threads both insert would be ambiguous.
        token = object()
        if signature != writable and self._aliases.setdefault(signature, token) is token:
            self._insert([argument_type._code for argument_type in signature], entry_point, False)
        return entry_point


def _make_writable(argument_type: Any) -> Any:
    if isinstance(argument_type, types.Array):
        return argument_type.copy(readonly=False)
    if isinstance(argument_type, types.Tuple | types.UniTuple):
        return types.BaseTuple.from_types([*map(_make_writable, argument_type)])
    return argument_type


# Kernel loops


class TranslatedFunction(NamedTuple):
    """A function for Numba, with the text of all source and constants that it depends on."""

    function: Callable[..., Any]
    fingerprint: str


@cache
def create_loop(kernel: Kernel, *, inlined: bool = False) -> TranslatedFunction:
    """Create `loop(batch_size, row_count, column_count, *arguments)`, which runs `kernel`.

    A loop that other compiled code calls must be `inlined`, and is cached as a part of its caller.
    A call would reach this copy in the process that compiles it, and in later processes the
    caller's linked copy, which LLVM has optimized again and which rounds differently.
    """
    body, fingerprint = _translate_kernel(kernel)
    # On Arm, LLVM maximizes the vector bandwidth by default.
    is_narrow = isinstance(kernel, NarrowKernel) and platform.machine() in ("x86_64", "AMD64")
    compiler = _MaxBandwidthCompiler if is_narrow else _NoAliasCompiler
    fingerprint += compiler.__name__
    loop = _define_cacheable_function(
        LOOP_SOURCE, {"body": body}, name=kernel.name, fingerprint=fingerprint
    )
    jit = partial(numba.njit, nogil=True, forceinline=True) if inlined else create_dispatcher
    return TranslatedFunction(jit(loop, pipeline_class=compiler, **KERNEL_OPTIONS), fingerprint)


@cache
def _translate_kernel(kernel: Kernel) -> TranslatedFunction:
    """Translate the kernel's body, and its callees, to functions that Numba inlines."""
    source = ast.unparse(_CastInserter().visit(kernel.parse_definition()))
    namespace, fingerprints = kernel.get_free_variables(), [source]
    for name, value in sorted(namespace.items()):
        if isinstance(value, Kernel):
            namespace[name], fingerprint = _translate_kernel(value)
            fingerprints.append(fingerprint)
        else:
            fingerprints.append(f"{name} = {value!r}")
    namespace |= {"_index": np.uintp, "_float": np.float32}
    label = f"{kernel.function.__module__}.{kernel.name} on the CPU"
    function = define_function(source, namespace, label=label)
    jitable = register_jitable(forceinline=True, **KERNEL_OPTIONS)(function)
    return TranslatedFunction(jitable, "\n".join(fingerprints))


class _CastInserter(ast.NodeTransformer):
    """Casts subscripts to unsigned and float literals to float32, so that LLVM can vectorize."""

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return _wrap_in_call("_float", node) if isinstance(node.value, float) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.slice, ast.Tuple):
            node.slice.elts = [_wrap_in_call("_index", index) for index in node.slice.elts]
        elif not isinstance(node.slice, ast.Constant):
            node.slice = _wrap_in_call("_index", node.slice)
        return node


def _wrap_in_call(function_name: str, argument: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function_name), [argument], [])


class _NoAliasCompiler(Compiler):
    """Marks array arguments `noalias`: LLVM may assume that they do not overlap."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        _log_first_compilation()
        return super().define_pipelines()


class _MaxBandwidthCompiler(_NoAliasCompiler):
    """Makes LLVM choose the vectorization factor by a loop's narrowest type.

    The LLVM option is global. Numba holds its compiler lock during `compile_extra`, so the option
    affects no other function.
    """

    def compile_extra(self, function: Any) -> Any:
        set_option("", "-vectorizer-maximize-bandwidth=true")
        try:
            return super().compile_extra(function)
        finally:
            set_option("", "-vectorizer-maximize-bandwidth=false")


@cache
def _log_first_compilation() -> None:
    log.warning("Compiling kernels for this CPU. Later runs load them from the cache.")


# Recorded launch sequences


class RecordedLaunchSequence:
    """Replays launches on fixed, contiguous arrays in one native call, and keeps the arrays alive.

    Optical flow takes about sixty small launches per batch. From Python their overhead would
    exceed their work, and each would yield the GIL to another thread.
    """

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._arrays: list[np.ndarray] = []
        rows = [self._encode_launch(launch) for launch in launches]
        width = max(map(len, rows))
        self._table = np.array([row + [0] * (width - len(row)) for row in rows], np.intp)
        self._replay = _get_replay_dispatcher()

    def __call__(self, batch_size: int) -> None:
        self._replay(batch_size, self._table)

    def _encode_launch(self, launch: Launch) -> list[int]:
        """Return the launch's row of the table. Scalars are stored as 0-dimensional arrays."""
        arrays = [
            np.asarray(np.float32(argument) if type(argument) is float else argument)
            for argument in launch.arguments
        ]
        if not all(array.flags.c_contiguous for array in arrays):
            raise ValueError(f"{launch.kernel} is recorded with an array that is not contiguous")
        self._arrays += arrays
        signature = tuple((array.dtype, array.ndim) for array in arrays)
        entry_point = _compile_entry_point(launch.kernel, signature)
        descriptors = [value for array in arrays for value in (array.ctypes.data, *array.shape)]
        return [entry_point.address, launch.row_count, launch.column_count, *descriptors]


@cache
def _compile_entry_point(kernel: Kernel, signature: tuple[tuple[np.dtype, int], ...]) -> Any:
    """Compile a C function that decodes a table row and runs `kernel` with its arguments.

    `signature` holds each argument's dtype and number of dimensions.
    """
    arguments, column = [], FIRST_ARGUMENT_COLUMN
    for dtype, ndim in signature:
        shape = "".join(f"integers[{column + 1 + axis}], " for axis in range(ndim)) or "1,"
        array = f"carray(pointers[{column}], ({shape}), np.{dtype})"
        arguments.append(array if ndim else f"{array}[0]")
        column += 1 + ndim
    source = (
        "def entry(batch_size, integers, pointers):\n"
        f"    loop(batch_size, integers[1], integers[2], {', '.join(arguments)})\n"
    )
    loop, fingerprint = create_loop(kernel, inlined=True)
    namespace = {"loop": loop, "carray": numba.carray, "np": np}
    function = _define_cacheable_function(
        source, namespace, name=f"{kernel.name}_entry", fingerprint=fingerprint
    )
    c_signature = ENTRY_SIGNATURE.args, ENTRY_SIGNATURE.return_type
    entry_point = enable_disk_cache(CFunc(function, c_signature, locals={}, options={}))
    with defer_signals():
        entry_point.compile()
    return entry_point


@intrinsic
def _call_entry_point(_: Any, address: Any, batch_size: Any, row_address: Any) -> Any:
    """Emit an indirect call of the `ENTRY_SIGNATURE` function at the integer `address`."""

    def emit_call(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        address, batch_size, row_address = values
        row = builder.inttoptr(row_address, ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [batch_size.type, row.type, row.type])
        builder.call(builder.inttoptr(address, function_type.as_pointer()), [batch_size, row, row])

    return types.void(address, batch_size, row_address), emit_call


def _replay_table(batch_size: int, table: np.ndarray) -> None:
    for row in table:
        _call_entry_point(row[0], batch_size, row.ctypes.data)


@cache
def _get_replay_dispatcher() -> Callable[[int, np.ndarray], None]:
    """Create the dispatcher on first use, because enabling its cache creates a directory."""
    return create_dispatcher(_replay_table)
