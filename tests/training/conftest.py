"""These tests need the `train` extra."""

import logging
import signal
from types import SimpleNamespace

import pytest
import timm
import torch

from flowprofile.tools.cli import build_app
from support.models import write_class_directories


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    return write_class_directories(
        tmp_path_factory.mktemp("clips"), ("red", "blue", "green"), clip_count=4
    )


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """The name of a small backbone with random weights, for images of 32 pixels."""
    directory = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_resnet"), directory, safe_serialization=True)
    return f"local-dir:{directory}"


@pytest.fixture
def run_in_process(tiny_backbone, capsys, caplog):
    """Runs a command with the tiny backbone. A subprocess would import PyTorch again."""

    def run_command(*arguments):
        arguments = [*map(str, arguments), "--backbone", tiny_backbone, "--size", "32"]
        with caplog.at_level(logging.INFO, "flowprofile"):
            assert not build_app()(arguments, standalone_mode=False)
        return SimpleNamespace(stdout=capsys.readouterr().out, log=caplog.text)

    sigterm_handler, thread_count = signal.getsignal(signal.SIGTERM), torch.get_num_threads()
    yield run_command
    signal.signal(signal.SIGTERM, sigterm_handler)
    torch.set_num_threads(thread_count)
