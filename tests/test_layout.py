"""The import graph: three layers, ordered packages within each, and no cycles."""

import ast
import importlib.util
import subprocess
import sys
import tomllib
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# A package or module may import only those before it. docs/architecture.md has the same order.
LAYERS = {
    "stream": """errors redaction paths process timing compute frame batching motion imaging video
        flow pooling features rhythm mkr activity offline classify learn selfcheck""",
    "nodes": """core config node runtime transport capture analysis sinks history mqtt web graph
        workers pipeline dataset""",
    "tools": """console jobs synthetic datasets plots summaries embeddings recap training demo
        supervisor watcher validation commands cli""",
}
SOCKET_AND_THREAD_NAMES = (
    "socket", "socketserver", "asyncio", "zmq", "_thread", "concurrent", "multiprocessing",
    "threading.Thread", "threading.Timer",
)  # fmt: skip


def find_imported_names(source, package):
    """Every absolute name that `source` imports, also inside functions and for typing."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "threading":
            yield f"threading.{node.attr}"


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["flowprofile", *parts]).removesuffix(".__init__")


def list_source_files():
    return [
        path
        for layer in LAYERS
        for pattern in ("*.py", "*.pyi")
        for path in (ROOT / layer).rglob(pattern)
    ]


def is_within(name, *prefixes):
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def build_module_graph(imports):
    """Map each module to the project modules that it imports."""

    def find_module(name):
        return name if not name or name in imports else find_module(name.rpartition(".")[0])

    return {
        module: set(map(find_module, names)) - {"", module} for module, names in imports.items()
    }


def find_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def find_importers(imports, *prefixes):
    return {module for module in imports for name in imports[module] if is_within(name, *prefixes)}


@pytest.fixture(scope="module")
def imports():
    """The names that each module imports. A stub counts as its module."""
    result = {}
    for path in list_source_files():
        names = find_imported_names(path.read_bytes(), get_module_name(path.parent))
        result.setdefault(get_module_name(path), set()).update(names)
    return result


def test_finds_every_form_of_import():
    source = "import a.b\nfrom ...nodes import x\ndef f():\n from . import y\n threading.Thread"
    assert set(find_imported_names(source, "flowprofile.stream.flow")) == {
        "a.b",
        "flowprofile.nodes.x",
        "flowprofile.stream.flow.y",
        "threading.Thread",
    }


def test_finds_cycle_through_imported_names():
    graph = build_module_graph({"p.a": {"p.b.Class", "os"}, "p.b": {"p.a"}, "p.c": {"p.a"}})
    assert set(find_cycle(graph)) == {"p.a", "p.b"}


def test_no_module_is_in_an_import_cycle(imports):
    assert find_cycle(build_module_graph(imports)) is None


def test_no_nested_package_is_in_an_import_cycle(imports):
    graph = {}
    for module, targets in build_module_graph(imports).items():
        for target in targets:
            module_parts, target_parts = module.split("."), target.split(".")
            for depth, pair in enumerate(zip(module_parts, target_parts, strict=False), 1):
                if pair[0] != pair[1]:
                    siblings = graph.setdefault(".".join(module_parts[:depth]), set())
                    siblings.add(".".join(target_parts[:depth]))
                    break
    assert find_cycle(graph) is None


def test_imports_follow_the_order_of_layers_and_packages(imports):
    # A layer's own __init__ exports its public names, so it comes after the layer's packages.
    order = [
        f"flowprofile.{layer}{suffix}"
        for layer, names in LAYERS.items()
        for suffix in [*(f".{name}" for name in names.split()), ""]
    ]
    packages = {module: ".".join(module.split(".")[:3]) for module in imports}
    assert set(packages.values()) == set(order)
    violations = [
        f"{module} imports {target}"
        for module, targets in build_module_graph(imports).items()
        for target in targets
        if order.index(packages[target]) > order.index(packages[module])
    ]
    assert violations == []
    assert find_importers(imports, *LAYERS) == set()


def test_stream_has_no_socket_or_thread(imports):
    importers = find_importers(imports, *SOCKET_AND_THREAD_NAMES)
    assert [module for module in importers if is_within(module, "flowprofile.stream")] == []


def test_only_three_commands_import_validation(imports):
    package = "flowprofile.tools.validation"
    importers = {name for name in find_importers(imports, package) if not is_within(name, package)}
    assert importers == {
        f"flowprofile.tools.commands.{name}" for name in ("bench", "check", "soak")
    }


def test_only_numba_backend_imports_numba_internals(imports):
    importers = find_importers(imports, "numba.core", "numba.extending", "numba.np", "llvmlite")
    assert importers == {"flowprofile.stream.compute.numba_backend"}


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted({get_module_name(path.parent) for path in list_source_files()})


def test_layers_are_installed_only_under_flowprofile(tmp_path):
    names = [*LAYERS, *(f"flowprofile.{layer}" for layer in LAYERS)]
    code = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    output = subprocess.check_output([sys.executable, "-I", "-c", code], cwd=tmp_path, text=True)
    assert output.split() == names[3:]


IMPORT_ALL_MODULES = """
import atexit, gc, importlib, logging, os, signal, sys, threading, warnings

def record_caller(owner, name):
    function = getattr(owner, name)
    def wrapper(*args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith("flowprofile"):
            print(caller, "calls", name)
        return function(*args, **kwargs)
    setattr(owner, name, wrapper)

def record_event(event, args):
    if event == "ctypes.dlopen" and "flowprofile" in sys._getframe(2).f_globals["__name__"]:
        print("a module loads", args)

for owner, name in [
    (atexit, "register"), (signal, "signal"), (threading.Thread, "start"), (gc, "disable"),
    (gc, "freeze"), (logging, "basicConfig"), (warnings, "filterwarnings"),
    (os.environ, "setdefault"), (type(os.environ), "__setitem__"), (sys, "setswitchinterval"),
]:
    record_caller(owner, name)
sys.addaudithook(record_event)
for module in sys.argv[1:]:
    try:
        importlib.import_module(module)
    except Exception as error:
        missing = error if isinstance(error, ModuleNotFoundError) else error.__context__
        if not isinstance(missing, ModuleNotFoundError) or missing.name.startswith("flowprofile"):
            raise
"""


@pytest.mark.slow
def test_importing_has_no_process_wide_side_effect(imports):
    command = [sys.executable, "-c", IMPORT_ALL_MODULES, *imports]
    assert subprocess.check_output(command, text=True) == ""
