"""Files that commit c4c41c6 wrote open whole. Never regenerate the files in this directory.

The released history is tested beside the store, from tests/nodes/history/format_1.sql.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zmq

from flowprofile.nodes.transport.keys import load_client_key, load_server_keys
from flowprofile.stream.classify.classifier import Classifier
from support.command import run_flowprofile

DIRECTORY = Path(__file__).parent


def read_images(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.png")}


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_summarize_resumes_from_manifest_1(tmp_path):
    videos = tmp_path / "videos"
    summaries = shutil.copytree(DIRECTORY / "summaries", tmp_path / "summaries")
    header, clip = read_json_lines(summaries / "manifest.jsonl")
    video = videos / "run" / "a.mp4"
    video.parent.mkdir(parents=True)
    # The recorded size and time with no video in it, so that only a resumed run succeeds.
    video.write_bytes(bytes(clip["size_bytes"]))
    os.utime(video, ns=(clip["modified_ns"],) * 2)
    expected_images = read_images(summaries)

    result = run_flowprofile("summarize", videos, "-o", summaries, "--window", 16, "--stride", 8)

    assert result.returncode == 0, result.stderr
    assert read_json_lines(summaries / "manifest.jsonl") == [header, clip | {"source": str(video)}]
    assert len(expected_images) == 3
    assert read_images(summaries) == expected_images


@pytest.mark.onnxruntime
def test_classifier_loads_model_metadata_1():
    classifier = Classifier(DIRECTORY / "model.onnx")

    card = classifier.card
    assert (card.labels, card.threshold, card.smooth_s) == (("red", "blue"), 0.6, 2.0)
    assert (card.summaries.window, card.summaries.stride) == ("1s", "0.5s")
    images = [np.full((48, 64, 3), color, np.uint8) for color in [(255, 0, 0), (0, 0, 255)]]
    assert classifier.logits(images).argmax(axis=1).tolist() == [0, 1]


def test_released_key_files_load(tmp_path):
    def write_keys(name, **keys):
        lines = (f'    {role}-key = "{key.decode()}"\n' for role, key in keys.items())
        (tmp_path / name).write_text("".join(["curve\n", *lines]))

    server_public, server_secret = zmq.curve_keypair()
    public, secret = zmq.curve_keypair()
    (tmp_path / "allowed").mkdir()
    write_keys("server.key_secret", public=server_public, secret=server_secret)
    write_keys("allowed/viewer.key", public=public)
    write_keys("viewer.key_secret", public=public, secret=secret, server=server_public)

    assert load_server_keys(tmp_path) == (server_public, server_secret, {public})
    assert load_client_key(tmp_path / "viewer.key_secret") == (public, secret, server_public)
