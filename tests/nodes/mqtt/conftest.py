import pytest

from support.mqtt import MosquittoBroker


@pytest.fixture
def broker(tmp_path):
    server = MosquittoBroker(tmp_path)
    server.start()
    yield server
    server.kill()
