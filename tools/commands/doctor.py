"""`flowprofile doctor`."""

import platform
from collections.abc import Iterator
from importlib import metadata

from flowprofile.stream.errors import DeviceError, FlowprofileError

LIBRARIES = ("flowprofile", "av", "numpy", "scipy", "numba", "opencv-python-headless", "pyzmq")
DECODERS = ("h264", "hevc", "mjpeg", "mpeg4", "vp8", "vp9", "libdav1d", "theora")


def doctor() -> None:
    """Report versions, decoders and devices, and compare each GPU kernel with the CPU."""
    for topic, text in _describe_software():
        print(f"{topic:20} {text}")
    _check_gpu()


def _describe_software() -> Iterator[tuple[str, str]]:
    import av
    import zmq
    from av.codec.hwaccel import hwdevices_available

    from flowprofile.stream.compute.cpu import count_usable_cores

    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "libraries", ", ".join(f"{name} {metadata.version(name)}" for name in LIBRARIES)
    yield "ZeroMQ", f"{zmq.zmq_version()}, {'with' if zmq.has('curve') else 'without'} CURVE"
    yield "FFmpeg", av.ffmpeg_version_info
    yield "decoders", ", ".join(name for name in DECODERS if name in av.codecs_available)
    yield "hwaccel in this PyAV", ", ".join(hwdevices_available()) or "none"
    yield "CPU", f"{count_usable_cores()} cores, {platform.machine()}"


def _check_gpu() -> None:
    from flowprofile.stream import selfcheck
    from flowprofile.stream.compute import get_device

    try:
        gpu = get_device("cuda")
    except FlowprofileError as error:
        print(f"{'GPU':20} none, so --device auto takes the CPU: {error}")
        return
    print(f"{'GPU':20} {gpu.describe()}", flush=True)
    results = selfcheck.compare_with_cpu(gpu)
    for name, difference, passed in results:
        outcome = f"differs from the CPU by {difference:.1e}" if difference else "equals the CPU"
        print(f"  {name:24} {'ok' if passed else 'FAILED'}: {outcome}")
    if not all(result.passed for result in results):
        raise DeviceError("the GPU failed the comparison, so --device auto takes the CPU")
    print("The GPU passed, so --device auto takes it.")
