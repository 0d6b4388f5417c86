from .config import load_settings as load_settings
from .keys import make_keys as make_keys
from .message import Message as Message
from .node import Node as Node
from .pipeline import Pipeline as Pipeline
from .settings import Settings as Settings
from .subscriber import Subscriber as Subscriber
from .transport.worker import serve as serve
