"""The settings of a pipeline and of each camera, and the constraints between them."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import fields, force_setattr

from flowprofile.nodes.core.errors import SettingsError
from flowprofile.stream.redaction import redact_credentials
from flowprofile.stream.timing import parse_duration
from flowprofile.stream.video.source import Source

from .schema import ValidatedStruct, check_keys, error_context
from .services import normalize_web_setting, parse_broker_url, parse_topic_prefix
from .validators import (
    check_case_insensitive_uniqueness,
    check_name,
    check_zones,
    parse_polygons,
    parse_positive_seconds,
    read_password,
)

if TYPE_CHECKING:
    from flowprofile.stream.offline import SummaryOptions

DEFAULT_PUBLISH_ADDRESS = "tcp://127.0.0.1:5555"
# Settings whose values are paths: "~" is expanded, and the loader resolves relative ones.
PATH_KEYS = (
    "password_file",
    "ca_file",
    "keys",
    "node_key",
    "classifier",
    "out",
    "store",
    "web_token_file",
    "mqtt_password_file",
    "mqtt_ca_file",
)
PASSWORD_KEYS = {"password_env", "password_file"}
# A classifier fixes these, so that live summaries match its training images.
MODEL_DEFINED_OPTIONS = ("method", "r", "window", "stride", "width", "flow")

Text = Annotated[str, Meta(pattern=r"^[^\x00]+\Z")]
FramesOrSeconds = Annotated[
    int | str, Meta(description='a number of frames, or seconds such as "2.5s"')
]
Seconds = Annotated[float | str, Meta(description='seconds, such as 30 or "30s"')]
WebSetting = Annotated[bool | int | str, Meta(description="true, a port or HOST:PORT")]
Method = Literal["fpi", "weighted", "exact", "dynamic", "eigen", "mean", "max"]
Preset = Literal["fast", "balanced", "fine"]
DeviceChoice = Literal["auto", "cpu", "cuda"]


class CameraOptions(ValidatedStruct, frozen=True, kw_only=True):
    """The options that apply to one camera or to all. docs/configuration.md describes each."""

    window: FramesOrSeconds = 64
    stride: FramesOrSeconds = 8
    mkr_window: Annotated[int, Meta(ge=32, le=2048)] = 256
    width: Annotated[int, Meta(ge=16, le=8192)] = 640
    method: Method = "fpi"
    r: Annotated[int, Meta(ge=1, le=1000)] = 1
    flow: Preset = "fast"
    max_fps: Annotated[float, Meta(gt=0, le=100_000)] | None = None
    realtime: bool = False
    loop: bool = False
    rtsp_transport: Literal["tcp", "udp"] = "tcp"
    hwaccel: Text | None = None
    password_env: Text | None = None
    password_file: Text | None = None
    ca_file: Text | None = None
    events: bool = True
    zones: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies the default for each instance)
    masks: dict[str, Any] = {}  # noqa: RUF012
    rhythm: bool = True
    rhythm_zone: Text | None = None
    stall_after: Seconds | None = None

    def __post_init__(self) -> None:
        from flowprofile.stream.pooling.recipe import check_pooling  # loads NumPy

        super().__post_init__()
        with error_context():
            for name in ("window", "stride"):
                duration = parse_duration(redact_credentials(str(getattr(self, name))), name)
                force_setattr(self, name, str(duration) if duration.timed else duration.amount)
            check_pooling(self.window, self.stride, method=self.method, r=self.r)
        for name in PATH_KEYS:
            if path := getattr(self, name, None):
                force_setattr(self, name, os.path.expanduser(path))  # noqa: PTH111
        if self.password_env and self.password_file:
            raise SettingsError("give password_env or password_file, not both")
        force_setattr(self, "zones", parse_polygons(self.zones, "zone"))
        force_setattr(self, "masks", parse_polygons(self.masks, "mask"))
        if self.stall_after is not None:
            force_setattr(
                self, "stall_after", parse_positive_seconds(self.stall_after, "stall_after")
            )


class CameraSettings(CameraOptions, frozen=True, kw_only=True):
    """One camera's options, with the shared defaults applied. A pushed camera has no `source`."""

    name: str
    source: Text | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_zones(self.zones, self.masks, self.rhythm_zone)
        if self.stall_after and not self.events:
            raise SettingsError("stall_after raises an event, so it needs events = true")
        for name in ("rhythm_zone", "stall_after"):
            if getattr(self, name) and not self.rhythm:
                raise SettingsError(f"{name} needs the cycle count, so it needs rhythm = true")

    @property
    def zone_names(self) -> list[str]:
        """The names in `activity` messages: those of `zones`, or "all" if there are none."""
        return list(self.zones) or ["all"]

    @property
    def live(self) -> bool:
        """Whether frames arrive in real time, so that overload drops them instead of blocking."""
        return self.realtime or (self.source is not None and Source(self.source).live)

    @property
    def may_be_live(self) -> bool:
        """Also true for a URL that names a file, as it can turn out to serve a live stream."""
        return self.live or (self.source is not None and Source(self.source).kind == "url")

    def create_source(self) -> Source:
        """Create the source, reading the password from the environment or the file again."""
        with error_context(f"camera {self.name!r}"):
            if self.source is None:
                raise SettingsError("it has no source")
            password = read_password(self.password_env, self.password_file)
            return Source(self.source, password=password, ca_file=self.ca_file)


class Settings(CameraOptions, frozen=True, kw_only=True):
    """The settings of a pipeline. Its camera options are the defaults for every camera.

    `cameras` maps each name to a source, or to a table of `source` and that camera's own options:

        Settings(window="2s", cameras={"door": "door.mp4", "yard": {"source": URL, "r": 3}})
    """

    cameras: dict[str, Any] = {}  # noqa: RUF012
    device: DeviceChoice = "auto"
    processes: bool = False
    nodes: dict[str, Text] = {}  # noqa: RUF012
    node_key: Text | None = None
    cluster: Text | None = None
    group_size: Annotated[int, Meta(ge=1, le=1000)] = 8
    camera_cpus: Annotated[float, Meta(gt=0.001, le=64)] = 0.125
    camera_gpus: Annotated[float, Meta(gt=0.001, le=1)] = 0.03125
    publish: Text | None = None
    publish_frames: bool = False
    publish_fields: bool = False
    keys: Text | None = None
    classifier: Text | None = None
    web: WebSetting | None = None
    web_token_env: Text | None = None
    web_token_file: Text | None = None
    out: Text | None = None
    out_max_gb: Annotated[float, Meta(gt=0, le=1e6)] = 10
    store: Text | None = None
    store_days: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    store_max_gb: Annotated[float, Meta(gt=0.0005, le=1e6)] | None = None
    mqtt: Text | None = None
    mqtt_password_env: Text | None = None
    mqtt_password_file: Text | None = None
    mqtt_ca_file: Text | None = None
    mqtt_prefix: Text = "flowprofile"
    mqtt_name: Text | None = None
    mqtt_discovery: Text = "homeassistant"
    mqtt_interval: Seconds = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self._normalize_mqtt()
        web = normalize_web_setting(self.web, self.web_token_env, self.web_token_file)
        force_setattr(self, "web", web)
        tables = {name: _normalize_camera_table(entry) for name, entry in self.cameras.items()}
        force_setattr(self, "cameras", tables)
        for name in self.cameras:
            self.get_camera(name)  # validates the name and the table
        check_case_insensitive_uniqueness(self.cameras, "camera")
        if self.cluster:
            self._check_cluster()
        if self.classifier:
            check_model_compatibility(self, read_model_options(self.classifier))

    @classmethod
    def derive_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        model_path = values.get("classifier")
        if not (isinstance(model_path, str | os.PathLike) and model_path):
            return {}
        trained = read_model_options(model_path)
        return {name: getattr(trained, name) for name in MODEL_DEFINED_OPTIONS}

    def get_camera(self, name: str) -> CameraSettings:
        """Return the settings of camera `name`. One that is not in `cameras` gets the defaults."""
        with error_context("camera"):
            table = self.cameras.get(check_name(name), {})
        shared = {key: getattr(self, key) for key in CameraOptions.__struct_fields__}
        with error_context(f"camera {name!r}"):
            for key in table:
                if key in self.__struct_fields__ and key not in shared:
                    raise SettingsError(f"{key} holds for the whole run: put it above the cameras")
            check_keys(table, ("source", *shared))
            if not _uses_shared_password(table):
                shared.update(password_env=None, password_file=None)
            return CameraSettings(name=name, **(shared | table))

    @property
    def sources(self) -> list[CameraSettings]:
        """The cameras that have a `source`, as opposed to pushed cameras."""
        return [self.get_camera(name) for name, table in self.cameras.items() if "source" in table]

    @property
    def may_have_live_camera(self) -> bool:
        """Whether any camera `may_be_live`. With `realtime`, every pushed camera is live."""
        return self.realtime or any(self.get_camera(name).may_be_live for name in self.cameras)

    @property
    def live_cameras(self) -> list[CameraSettings]:
        """The live cameras. If `cameras` is empty, a default one represents the pushed cameras."""
        return [
            camera for camera in map(self.get_camera, self.cameras or ["camera"]) if camera.live
        ]

    def _normalize_mqtt(self) -> None:
        for name in ("mqtt_prefix", "mqtt_discovery"):
            force_setattr(self, name, parse_topic_prefix(getattr(self, name), name))
        interval_s = parse_positive_seconds(self.mqtt_interval, "mqtt_interval")
        force_setattr(self, "mqtt_interval", interval_s)
        if self.mqtt_name:
            with error_context("mqtt_name"):
                check_name(self.mqtt_name)
        if not self.mqtt:
            return
        broker = parse_broker_url(self.mqtt)
        password_sources = broker.password, self.mqtt_password_env, self.mqtt_password_file
        if sum(map(bool, password_sources)) > 1:
            raise SettingsError(
                "give the MQTT password once: in mqtt_password_env, mqtt_password_file or the URL"
            )
        if any(password_sources) and not broker.user:
            raise SettingsError("an MQTT password needs a user, as in mqtt://USER@HOST")
        if self.mqtt_ca_file and not broker.tls:
            raise SettingsError("mqtt_ca_file is for TLS, so the URL must start with mqtts://")

    def _check_cluster(self) -> None:
        for name in ("publish_frames", "processes"):
            if getattr(self, name):
                raise SettingsError(
                    f"{name} does not go with cluster, where frames stay in one process"
                )
        for name, table in self.cameras.items():
            if "source" not in table or Source(table["source"]).kind == "camera":
                raise SettingsError(
                    f"camera {name!r}: on a cluster, a source is a URL or a shared file"
                )


DEFAULTS = {field.name: field.default for field in fields(Settings)}
# A reload cannot change these.
RESTART_KEYS = (
    *("device", "processes", "nodes", "node_key", "cluster", "publish", "keys", "store"),
    *(name for name in Settings.__struct_fields__ if name.startswith("mqtt")),
    *("web", "web_token_env", "web_token_file"),
)
# A reload can change these but cannot turn them on or off, as each decides whether a node exists.
NODE_ENABLING_KEYS = ("classifier", "out")


def check_reloadable(current: Settings, requested: Settings) -> None:
    """Raise `SettingsError` if going from `current` to `requested` needs a restart."""
    for name in RESTART_KEYS:
        if getattr(requested, name) != getattr(current, name):
            raise SettingsError(f"{name} cannot change in a running pipeline: restart it")
    for name in NODE_ENABLING_KEYS:
        if bool(getattr(requested, name)) != bool(getattr(current, name)):
            raise SettingsError(
                f"{name} cannot be turned on or off in a running pipeline: restart it"
            )


def read_model_options(model_path: str | os.PathLike[str]) -> SummaryOptions:
    """Read the summary options that the classifier at `model_path` was trained with."""
    from flowprofile.stream.classify.metadata import read_model_metadata

    with error_context("classifier"):
        return read_model_metadata(os.path.expanduser(model_path)).summaries  # noqa: PTH111 (it never raises)


def check_model_compatibility(settings: Settings, trained: SummaryOptions) -> None:
    """Reject `settings` under which summaries would differ from the model's training images."""
    _check_model_options(settings, trained)
    for name in settings.cameras:
        with error_context(f"camera {name!r}"):
            _check_model_options(settings.get_camera(name), trained)


def _check_model_options(options: CameraOptions, trained: SummaryOptions) -> None:
    for name in MODEL_DEFINED_OPTIONS:
        actual, expected = getattr(options, name), getattr(trained, name)
        if str(actual) == str(expected):
            continue
        if name != "stride" or not _has_same_rounded_window(options, trained):
            raise SettingsError(
                f"the classifier was trained with {name} {expected}, not {actual}: "
                f"leave {name} out, and it is taken from the model"
            )


def _has_same_rounded_window(options: CameraOptions, trained: SummaryOptions) -> bool:
    """Whether both strides round the window up to the same length, and so give the same images."""
    from flowprofile.stream.pooling.recipe import PoolingConfig

    window, lengths = parse_duration(options.window), []
    for stride in (parse_duration(options.stride), parse_duration(trained.stride or 0)):
        stride_count = PoolingConfig(window, stride, trained.method, trained.r).stride_count
        lengths.append(stride_count and round(stride_count * stride.amount, 6))
    return lengths[0] is not None and lengths[0] == lengths[1]


def _normalize_camera_table(entry: Any) -> dict[str, Any]:
    """Convert a value of `Settings.cameras`, which is a source or a table, to a table."""
    table = dict(entry) if isinstance(entry, Mapping) else {"source": entry}
    if type(table.get("source")) is int:  # the index of a local camera
        table["source"] = str(table["source"])
    return {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in table.items()
    }


def _uses_shared_password(table: Mapping[str, Any]) -> bool:
    """Whether the camera's source is a URL that has a user name and no password of its own."""
    credentials, separator, _ = str(table.get("source")).partition("://")[2].rpartition("@")
    return bool(separator) and ":" not in credentials and not table.keys() & PASSWORD_KEYS
