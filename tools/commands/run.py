"""`flowprofile run`."""

from pathlib import Path
from typing import Annotated, Any

from msgspec.structs import replace
from typer import Argument, Option

from flowprofile.nodes.config.settings import DEFAULT_PUBLISH_ADDRESS, Settings
from flowprofile.stream.errors import InputError
from flowprofile.tools.console import options
from flowprofile.tools.console.process import SignalHandler

CONFIG_SUFFIXES = (".toml", ".toml.txt")  # Notepad adds the .txt
# For each setting, the flags that have no effect without it.
DEPENDENT_FLAGS = {
    "publish": ("keys",),
    "out": ("out_max_gb",),
    "store": ("store_days", "store_max_gb"),
    "mqtt": ("mqtt_password_env", "mqtt_password_file", "mqtt_ca_file", "mqtt_name"),
    "web": ("web_token_env", "web_token_file"),
}


def run(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE|CONFIG.toml",
            help="Videos, directories of frames, URLs or camera numbers; or one settings file.",
        ),
    ],
    window: options.Window = None,
    stride: options.Stride = None,
    mkr_window: Annotated[
        int | None,
        Option(
            help=options.format_help_with_default(
                "Frames in the embedding; periods may be longer.", "mkr_window"
            )
        ),
    ] = None,
    width: options.Width = None,
    method: options.Method = None,
    r: options.R = None,
    flow: options.Flow = None,
    device: options.Device = None,
    publish: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="A ZeroMQ address, or off. A file waits for the first subscriber.  "
            f"[default: {DEFAULT_PUBLISH_ADDRESS} if a source is live]",
        ),
    ] = None,
    keys: options.Keys = None,
    out: options.Out = None,
    out_max_gb: options.OutMaxGb = None,
    store: Annotated[
        str | None, Option(metavar="DIR", help="Keep a history of events and cycles here.")
    ] = None,
    store_days: Annotated[
        float | None, Option(help="Delete older history. Stored with the history.  [initially: 90]")
    ] = None,
    store_max_gb: Annotated[
        float | None, Option(help="The same, for the history's size.  [initially: 10]")
    ] = None,
    mqtt: Annotated[
        str | None,
        Option(metavar="URL", help="Report to a broker and Home Assistant: mqtt[s]://USER@HOST."),
    ] = None,
    mqtt_password_env: Annotated[
        str | None, Option(metavar="NAME", help="The variable that holds that user's password.")
    ] = None,
    mqtt_password_file: Annotated[
        str | None, Option(metavar="FILE", help="The file that holds it.")
    ] = None,
    mqtt_ca_file: Annotated[
        str | None, Option(metavar="FILE", help="Certificate authorities for the broker.")
    ] = None,
    mqtt_name: Annotated[
        str | None, Option(metavar="NAME", help="This run's name in its MQTT topics.")
    ] = None,
    web: options.Web = None,
    web_token_env: options.WebTokenEnv = None,
    web_token_file: options.WebTokenFile = None,
    jsonl: options.Jsonl = False,
    classifier: Annotated[
        Path | None,
        Option(metavar="MODEL.onnx", help="Label the summaries. It sets how they are made."),
    ] = None,
    realtime: Annotated[
        bool | None, Option(help="Play files at their frame rate, as if live.", show_default=False)
    ] = None,
    loop: Annotated[bool | None, Option(help="Repeat files forever.", show_default=False)] = None,
    max_fps: Annotated[
        float | None, Option(help="Analyse at most this many frames a second.")
    ] = None,
    rtsp_transport: Annotated[
        str | None,
        Option(
            metavar="tcp|udp",
            help=options.format_help_with_default("The transport for RTSP.", "rtsp_transport"),
        ),
    ] = None,
    hwaccel: Annotated[
        str | None, Option(metavar="NAME", help="Hardware decoder: auto, cuda, qsv and so on.")
    ] = None,
    password_env: Annotated[
        str | None,
        Option(metavar="NAME", help="The variable that holds the password for rtsp://USER@HOST."),
    ] = None,
    password_file: Annotated[
        str | None, Option(metavar="FILE", help="The file that holds that password.")
    ] = None,
    ca_file: Annotated[
        str | None,
        Option(metavar="FILE", help="Certificate authorities for https:// and rtsps:// sources."),
    ] = None,
    rhythm: Annotated[
        bool | None,
        Option(
            help=options.format_help_with_default("Count cycles.", "rhythm"), show_default=False
        ),
    ] = None,
    cluster: options.Cluster = None,
    processes: Annotated[
        bool | None, Option(help="Run each node in a process of its own.", show_default=False)
    ] = None,
) -> None:
    """Analyse videos or cameras, and publish, save or print the results.

    Flags override the file of settings. SIGHUP reloads that file, password files and the model.
    """
    arguments = dict(locals())  # each flag has the name of its setting
    flags = {
        key: arguments[key]
        for key in arguments
        if key in Settings.__struct_fields__ and arguments[key] is not None
    }
    from_file = any(source.lower().endswith(CONFIG_SUFFIXES) for source in sources)
    if from_file and len(sources) > 1:
        raise InputError("give either sources or one file of settings, which can list many")
    signals = SignalHandler(reloads=True)

    def load_settings() -> Settings:
        return _load_run_settings(sources, flags, from_file=from_file)

    settings = load_settings()
    _check_dependent_flags(settings, flags)
    from flowprofile.stream.compute import get_device
    from flowprofile.tools.supervisor import supervise_pipeline

    if not settings.cluster:
        with signals.exit_on_stop():
            get_device(settings.device)  # validating a GPU compiles every kernel on this thread
    supervise_pipeline(settings, load_settings=load_settings, signals=signals, jsonl=jsonl)


def _load_run_settings(sources: list[str], flags: dict[str, Any], *, from_file: bool) -> Settings:
    """Load the settings, and validate the sources and directories without opening them."""
    from flowprofile.nodes.config.loader import create_settings_for_sources, load_settings
    from flowprofile.nodes.core.filesystem import check_writable_directory

    settings = (
        load_settings(sources[0], **flags)
        if from_file
        else create_settings_for_sources(sources, **flags)
    )
    if not settings.cameras:
        raise InputError(f"{sources[0]} has no camera: add a [cameras.NAME] table with a source")
    cameras = [settings.get_camera(name) for name in settings.cameras]
    for camera in cameras:
        camera.create_source().validate()
    for directory in filter(None, (settings.out, settings.store)):
        check_writable_directory(Path(directory))
    if settings.publish is None and any(camera.live for camera in cameras):
        return replace(settings, publish=DEFAULT_PUBLISH_ADDRESS)
    return replace(settings, publish=None) if settings.publish == "off" else settings


def _check_dependent_flags(settings: Settings, flags: dict[str, Any]) -> None:
    missing_flags = {
        flag: f"--{setting}"
        for setting, dependent_flags in DEPENDENT_FLAGS.items()
        for flag in dependent_flags
        if not getattr(settings, setting)
    }
    if name := min(flags.keys() & missing_flags, default=None):
        raise InputError(f"--{name.replace('_', '-')} does nothing without {missing_flags[name]}")
