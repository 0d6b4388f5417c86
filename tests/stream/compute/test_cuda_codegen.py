"""Every kernel compiles for an H100. These tests need no GPU."""

import gc
import importlib
import re
from pathlib import Path

import cupy
import numpy as np
import pytest
from cuda.core import Program, ProgramOptions
from cuda.pathfinder import find_nvidia_header_directory
from cupyx.jit import _compile, _cuda_typerules, _cuda_types

import flowprofile.stream
from flowprofile.stream.compute import Array, Kernel, i32, kernel
from flowprofile.stream.compute.cpu import CpuDevice
from flowprofile.stream.compute.cuda_codegen import create_entry_function
from flowprofile.stream.compute.device import Device
from flowprofile.stream.compute.kernel import InlineFunction
from flowprofile.stream.selfcheck import launch_all_kernels
from flowprofile.stream.video.planes import downscale_2x, downscale_3x

pytestmark = pytest.mark.slow

NARROW_TYPE_PATTERN = r"(?:(?:un)?signed )?(?:char|short)"
INCLUDE_PATTERN = re.compile(r"^#include .*\n", re.MULTILINE)


class SignatureRecorder(CpuDevice):
    """Records the CUDA argument types of each launch, at the batch sizes of a GPU."""

    batch_pixels, max_batch = 1 << 25, 128
    record = Device.record

    def __init__(self):
        super().__init__()
        self.signatures = {}  # an ordered set of (kernel, argument types)

    def launch(self, kernel, shape, *arguments):
        self.signatures[kernel, tuple(map(get_cuda_type, arguments))] = None
        super().launch(kernel, shape, *arguments)


def get_cuda_type(argument):
    if np.isscalar(argument):
        return _cuda_typerules.get_ctype_from_scalar("cuda", argument)
    return _cuda_types.CArray(argument.dtype, argument.ndim, argument.flags.c_contiguous, True)


def transpile_kernel(kernel, argument_types):
    """Return CuPy's C++ translation. The entry point also takes the row and column counts."""
    entry_types = (get_cuda_type(1), get_cuda_type(1), *argument_types)
    attributes = ['extern "C"', "__global__"]
    entry_function = create_entry_function(kernel)
    return _compile.transpile(entry_function, attributes, "cuda", entry_types, _cuda_types.void)


def find_narrow_declarations(code):
    """Find 8- or 16-bit locals, parameters and results, whose arithmetic would overflow."""
    return re.findall(rf"(?<![<\w]){NARROW_TYPE_PATTERN} (?!char|short)\w+ ?[=;,()]", code)


@pytest.fixture(scope="module")
def signatures():
    recorder = SignatureRecorder()
    launch_all_kernels(recorder)
    for downscale in (
        downscale_2x,
        downscale_3x,
    ):  # the decoder's kernels, which run only on the CPU
        recorder.launch(downscale, (1, 1, 1), *np.zeros((2, 1, 3, 3), np.uint8))
    return list(recorder.signatures)


@pytest.fixture(scope="module")
def translations(signatures):
    return [transpile_kernel(*signature) for signature in signatures]


def test_self_check_launches_every_kernel(signatures):
    (package_directory,) = map(Path, flowprofile.stream.__path__)
    for path in package_directory.rglob("*.py"):
        if re.search(r"@\w*kernel", path.read_text()):
            parts = path.relative_to(package_directory).with_suffix("").parts
            importlib.import_module(".".join(["flowprofile.stream", *parts]))
    expected = {
        instance
        for instance in gc.get_objects()
        if issubclass(type(instance), Kernel)
        and type(instance) is not InlineFunction
        and instance.function.__module__.startswith("flowprofile.")
    }
    assert {kernel for kernel, _ in signatures} == expected


def test_every_kernel_compiles(translations):
    """All signatures share one translation unit, since parsing CuPy's headers takes seconds."""
    include_directory = Path(cupy.__file__).parent / "_core" / "include"
    cccl_directories = [
        include_directory / "cupy" / "_cccl" / name for name in ("libcudacxx", "cub", "thrust")
    ]
    options = ProgramOptions(
        arch="sm_90",
        std="c++17",
        define_macro="CUPY_JIT_MODE",
        device_as_default_execution_space=True,
        include_path=[
            *map(str, [include_directory, *cccl_directories]),
            find_nvidia_header_directory("cudart"),
        ],
    )
    includes = dict.fromkeys(['#include "cupy/complex.cuh"\n', '#include "cupy/carray.cuh"\n'])
    entry_names, namespaces = [], []
    for index, translation in enumerate(translations):
        includes |= dict.fromkeys(INCLUDE_PATTERN.findall(translation.code))
        entry_names.append(f"{translation.func_name}_signature_{index:03}")
        code = INCLUDE_PATTERN.sub("", translation.code)
        code = code.replace(f"void {translation.func_name}(", f"void {entry_names[-1]}(")
        namespaces.append(f"namespace signature_{index} {{\n{code}\n}}\n")
    program = Program("".join([*includes, *namespaces]), "c++", options)
    cubin = bytes(program.compile("cubin").code)
    assert [name for name in entry_names if name.encode() not in cubin] == []


def test_no_kernel_computes_in_8_or_16_bits(translations):
    declarations = [
        (translation.func_name, declaration)
        for translation in translations
        for declaration in find_narrow_declarations(translation.code)
    ]
    assert declarations == []


def test_an_uncast_load_is_detected():
    @kernel
    def add_without_cast(b: int, y: int, x: int, total: Array, pixels: Array):
        doubled = pixels[x] + pixels[x]
        total[x] = i32(doubled)

    argument_types = [get_cuda_type(np.zeros(1, dtype)) for dtype in (np.int32, np.uint8)]
    assert find_narrow_declarations(transpile_kernel(add_without_cast, argument_types).code)
