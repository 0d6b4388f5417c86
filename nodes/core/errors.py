"""The exceptions of the nodes layer."""

from flowprofile.stream.errors import FlowprofileError, InputError


class SettingsError(InputError):
    """An invalid setting. The message names the setting."""


class WireError(InputError):
    """A message that violates the wire format or exceeds its size limits."""


class AddressError(FlowprofileError):
    """An unusable address, or a peer that refuses the connection."""


class ClusterError(FlowprofileError):
    """A Ray cluster that cannot be joined, or whose workers cannot run the cameras."""


class ReceiveTimeoutError(FlowprofileError, TimeoutError):
    """No message arrived within the timeout."""


class NodeError(FlowprofileError):
    """A node failed. `__cause__` is the exception that the node raised, if there was one."""


def wrap_node_error(node_name: str, error: BaseException) -> FlowprofileError:
    """Wrap `error` in a one-line `NodeError`, unless it is already a `FlowprofileError`."""
    if isinstance(error, FlowprofileError):
        return error
    text = " ".join(str(error).split())
    wrapped = NodeError(f"the {node_name} node failed: {type(error).__name__}: {text}")
    wrapped.__cause__ = error
    return wrapped
