"""`flowprofile node`."""

from typing import Annotated, Literal

from typer import Argument

from flowprofile.tools.console import options
from flowprofile.tools.console.process import exit_on_sigterm


def node(
    name: Annotated[Literal["decoder", "flow", "fpi", "mkr"], Argument(help="Which node.")],
    address: Annotated[str, Argument(help="Where it listens, such as tcp://0.0.0.0:5601.")],
    keys: options.Keys = None,
) -> None:
    """Run one node here for a pipeline on another host.

    That pipeline's settings give this address under [nodes].
    """
    exit_on_sigterm()
    from flowprofile.nodes import serve
    from flowprofile.nodes.graph import load_builtin_node_class

    serve(load_builtin_node_class(name), address, keys=keys)
