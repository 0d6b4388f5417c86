"""User-facing errors. The command line prints each as one line, without a traceback."""

import errno
import importlib
import importlib.util
import os
import sys

# ONNX Runtime and Ray have no build for a later Python.
EXTRAS_FOR_3_14 = ("classify", "train", "cluster")


class FlowprofileError(Exception):
    """Base class for invalid input or configuration. The message is one line with the cause."""


class InputError(FlowprofileError, ValueError):
    """A value is invalid, or exceeds a documented limit."""


class DeviceError(FlowprofileError):
    """The requested device is unavailable or has failed."""


class MissingExtraError(FlowprofileError):
    """A feature needs an optional dependency that is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        needs_older_python = extra in EXTRAS_FOR_3_14 and sys.version_info >= (3, 15)
        super().__init__(
            f"{feature} needs the '{extra}' extra: "
            f'run pip install ".[{extra}]" in the flowprofile checkout'
            f"{', with Python 3.14' if needs_older_python else ''}"
        )


def require_extra(feature: str, extra: str, *module_names: str, load: bool = True) -> None:
    """Import `module_names`, or raise `MissingExtraError` saying that `feature` needs `extra`.

    With `load=False`, only check that the top-level modules are installed, which is faster.
    """
    for module_name in module_names:
        try:
            module = (importlib.import_module if load else importlib.util.find_spec)(module_name)
        except ImportError as error:
            raise MissingExtraError(feature, extra) from error
        if module is None:
            raise MissingExtraError(feature, extra)


def describe_descriptor_exhaustion(error: BaseException) -> str | None:
    """A message that names the limit, if `error` or one of its causes is EMFILE or ENFILE.

    The error's text is matched, since `ImportError` and C libraries pass on only `strerror`.
    """
    seen_ids = set()
    cause: BaseException | None = error
    while cause and id(cause) not in seen_ids:
        seen_ids.add(id(cause))
        if os.strerror(errno.ENFILE) in str(cause):
            return "the system is out of file descriptors: raise fs.file-max"
        if os.strerror(errno.EMFILE) in str(cause):
            limit = f" (limit {os.sysconf('SC_OPEN_MAX')})" if hasattr(os, "sysconf") else ""
            return f"out of file descriptors{limit}: raise ulimit -n, or LimitNOFILE in systemd"
        cause = cause.__cause__ or cause.__context__
    return None
