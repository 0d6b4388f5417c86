"""The kernel language, recorded launches, and the disk cache."""

import itertools
import os
import signal
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core.compiler import Compiler
from numpy import floor, sqrt

from flowprofile.stream import FlowprofileError
from flowprofile.stream.compute import Launch, f32, get_device, i32, inline, kernel
from flowprofile.stream.compute.numba_backend import create_dispatcher


@inline
def add_left_neighbor(pixels, b, y, x):
    return i32(pixels[b, y, x]) + i32(pixels[b, y, max(x - 1, 0)])


@kernel
def accumulate(b, y, x, totals, pixels, offset, scale):
    totals[b, y, x] += scale * floor(
        sqrt(abs(f32(add_left_neighbor(pixels, b, y, x) - offset)) + 0.5)
    )


def test_launches_and_replays_match_numpy(device):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 5, 300), np.uint8)
    left = np.concatenate([pixels[..., :1], pixels[..., :-1]], axis=2)
    increment = 1.5 * np.floor(np.sqrt(np.abs(pixels.astype(int) + left - 400) + 0.5))
    totals = device.xp.zeros(pixels.shape, np.float32)
    arguments = (totals, device.upload(pixels), 400, 1.5)
    device.launch(accumulate, pixels.shape, *arguments)
    replay_launches = device.record([Launch(accumulate, 5, 300, arguments)] * 2)
    for batch_size in (2, 1, 2, 2):
        replay_launches(batch_size)
    assert np.array_equal(device.download(totals), increment * np.array([9, 7, 1])[:, None, None])


PROGRAM = """
import numpy as np
from flowprofile.stream.compute import Launch, get_device, inline, kernel

SIZE = {size}

@inline
def get_value(x):
    return SIZE {sign} x

@kernel
def add_values(b, y, x, out):
    out[x] += get_value(x)

out, cpu = np.zeros(3, np.int32), get_device("cpu")
cpu.launch(add_values, (1, 1, 3), out)
cpu.record([Launch(add_values, 1, 3, (out,))])(1)
print(out.tolist())
"""


@pytest.mark.slow
def test_cache_is_invalidated_by_an_edit_to_a_callee_or_constant(tmp_path):
    def run_program(size, sign):
        (tmp_path / "program.py").write_text(PROGRAM.format(size=size, sign=sign))
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, tmp_path / "program.py"]
        process = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True
        )
        return process.stdout.strip(), process.stderr.count("Compiling")

    assert run_program(10, "+") == ("[20, 22, 24]", 1)
    assert run_program(10, "+") == ("[20, 22, 24]", 0)
    assert run_program(10, "-") == ("[20, 18, 16]", 1)
    assert run_program(20, "-") == ("[40, 38, 36]", 1)


@pytest.mark.parametrize("call", ["tempfile.TemporaryFile", "os.replace"], ids=["locked", "full"])
@pytest.mark.slow
def test_kernels_run_without_a_writable_cache_directory(tmp_path, call):
    # The tests may run as root, for whom no directory is read-only.
    failing_patch = f"import os, tempfile\n{call} = lambda *_, **__: open('.', 'w')\n"
    (tmp_path / "program.py").write_text(failing_patch + PROGRAM.format(size=10, sign="+"))
    process = subprocess.run(
        [sys.executable, tmp_path / "program.py"], capture_output=True, text=True
    )
    assert process.stdout.strip() == "[20, 22, 24]", process.stderr
    assert "Set NUMBA_CACHE_DIR" in process.stderr


def flip_middle_bytes(content):
    middle = len(content) // 2
    return (
        content[:middle]
        + bytes(byte ^ 0xFF for byte in content[middle:][:8])
        + content[middle + 8 :]
    )


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "flipped": flip_middle_bytes,
}


def double_value(value):
    return 2 * value


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def count_compilations(value=21):
    """Call `double_value` as a new process would, and return the number of cache misses."""
    dispatcher = create_dispatcher(double_value)
    assert dispatcher(value) == 2 * value
    return dispatcher.stats.cache_misses.total()


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"], ids=["index", "data"])
def test_a_corrupt_cache_file_is_a_miss_and_is_repaired(cache_directory, pattern, corruption):
    assert count_compilations() == 1
    (path,) = cache_directory.rglob(pattern)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert [count_compilations(), count_compilations()] == [1, 0]


def test_the_data_file_of_another_signature_is_a_miss(cache_directory):
    assert [count_compilations(21), count_compilations(0.25)] == [1, 1]
    integer_path, float_path = sorted(cache_directory.rglob("*.nbc"))
    float_path.write_bytes(integer_path.read_bytes())
    assert [count_compilations(0.25), count_compilations(0.25)] == [1, 0]


def add_first_elements(left, *others):
    return left[0] + others[0][0] + others[1][0]


def test_read_only_arrays_share_the_signature_of_writable_ones(cache_directory):
    dispatcher = create_dispatcher(add_first_elements)
    for flags in 2 * [*itertools.product((False, True), repeat=3)]:
        arrays = [np.full(2, value) for value in (1, 10, 100)]
        for array, writable in zip(arrays, flags, strict=True):
            array.flags.writeable = writable
        assert dispatcher(*arrays) == 111
    assert len(dispatcher.signatures) == 1


def test_sigint_in_a_compiler_finalizer_is_not_discarded(cache_directory):
    class InterruptedFinalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    class InterruptingCompiler(Compiler):
        def define_pipelines(self):
            InterruptedFinalizer()
            return super().define_pipelines()

    with pytest.raises(KeyboardInterrupt):
        create_dispatcher(double_value, pipeline_class=InterruptingCompiler)(1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_error_names_an_unknown_device():
    with pytest.raises(FlowprofileError, match="'gpu'"):
        get_device("gpu")
