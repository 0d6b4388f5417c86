"""The `flowprofile` command. Subcommand NAME is the function NAME in commands/NAME.py.

Those modules import heavy libraries inside their functions, so that `--help` is fast. This module
also defers its light imports, so that `main` catches an early Ctrl-C.
"""

import atexit
import importlib
import sys
from typing import TYPE_CHECKING, NoReturn

from .console import process

if TYPE_CHECKING:
    import typer

DESCRIPTION = "Monitor activity, count cycles and summarise motion in cameras and videos."
COMMANDS = [  # in the order of --help
    "demo",
    "run",
    "watch",
    "recap",
    "summarize",
    "embed",
    "train",
    "adopt",
    "reproduce",
    "bench",
    "doctor",
    "keys",
    "node",
    "check",
    "soak",
]


def build_app() -> typer.Typer:
    import typer

    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    version = typer.Option(False, "--version", callback=_print_version, help="Show the version.")
    app.callback(help=DESCRIPTION)(lambda version=version: None)
    for name in COMMANDS:
        module = importlib.import_module(f".commands.{name}", __package__)
        app.command()(getattr(module, name))
    return app


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print("flowprofile", version("flowprofile"))
        sys.exit()


def main() -> NoReturn:
    if sys.argv[1:2] == ["run"]:
        process.ignore_sighup()  # until `SignalHandler` exists; no setting is read before that
    process.limit_blas_threads()
    exit_code = 1
    atexit.register(lambda: process.exit_process(exit_code))  # registered first, so it runs last
    try:
        if sys.argv[1:2] in (["run"], ["node"]):
            from flowprofile.nodes.core.process import limit_malloc_arenas

            limit_malloc_arenas()  # before the first thread
        with process.delay_garbage_collection():
            exit_code = _run_command()
    except KeyboardInterrupt:
        exit_code = 130
    if nodes_process := sys.modules.get("flowprofile.nodes.core.process"):
        atexit.unregister(nodes_process.halt_compiler)  # `exit_process` need not wait for it
    sys.exit(exit_code)


def _run_command() -> int:
    import typer

    from flowprofile.stream.errors import FlowprofileError, describe_descriptor_exhaustion
    from flowprofile.stream.redaction import redact_credentials

    from .console.options import insert_default_web_address

    process.configure_logging()
    arguments = insert_default_web_address(sys.argv[1:] or ["--help"])
    try:
        return build_app()(arguments, prog_name="flowprofile", standalone_mode=False) or 0
    except FlowprofileError as error:
        exhaustion = describe_descriptor_exhaustion(error)
        is_explained = not exhaustion or "file descriptors" in str(error)
        return _report_error(str(error) if is_explained else f"{error}; {exhaustion}", 1)
    except typer.TyperException as error:  # a usage error, which quotes the arguments
        return _report_error(redact_credentials(error.format_message()), error.exit_code)
    except OSError as error:
        prefix = f"{redact_credentials(str(error.filename))}: " if error.filename else ""
        cause = describe_descriptor_exhaustion(error) or error.strerror
        return _report_error(prefix + (cause or redact_credentials(str(error))), 1)
    except SystemExit as error:
        return _report_error(error.code, 1) if isinstance(error.code, str) else error.code or 0
    except Exception as error:
        if exhaustion := describe_descriptor_exhaustion(error):
            return _report_error(exhaustion, 1)
        process.print_traceback(error)
        return 1


def _report_error(message: str, exit_code: int) -> int:
    print("flowprofile:", " ".join(message.splitlines()), file=sys.stderr)
    return exit_code
