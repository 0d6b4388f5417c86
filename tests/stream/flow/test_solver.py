"""A result depends only on its camera's frames, not on the batching."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from flowprofile.stream import Frame, OpticalFlow
from flowprofile.stream.compute import get_device
from support.scenes import generate_panning_clip

SIZES = {"a": (48, 64), "b": (48, 64), "c": (48, 64), "d": (60, 50)}
CLIPS = {
    camera: generate_panning_clip(60, size=size, speed=1 + seed % 3, seed=seed)
    for seed, (camera, size) in enumerate(SIZES.items())
}


def get_comparable_fields(motion):
    return motion.energy, motion.moving, motion.box, motion.restart, motion.field.tobytes()


def test_batches_equal_single_pushes(device):
    batch = st.lists(st.sampled_from(list(SIZES)), max_size=12)

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(batch, st.sampled_from([*SIZES, "none"])), max_size=5))
    def check_steps(steps):
        batched_flow = OpticalFlow(device=device)
        single_flows = {camera: OpticalFlow(device=device) for camera in SIZES}
        clips = {camera: iter(clip) for camera, clip in CLIPS.items()}
        for cameras, forgotten_camera in steps:
            frames = [Frame(next(clips[camera]), camera=camera) for camera in cameras]
            actual = [get_comparable_fields(motion) for motion in batched_flow.push_batch(frames)]
            assert actual == [
                get_comparable_fields(single_flows[frame.camera].push(frame)) for frame in frames
            ]
            batched_flow.forget(forgotten_camera)
            single_flows[forgotten_camera] = OpticalFlow(device=device)

    check_steps()


def test_energies_agree_with_those_of_the_cpu(device):
    frames = [Frame(image) for image in generate_panning_clip(20, size=(180, 320))]
    actual = [motion.energy for motion in OpticalFlow(device=device).push_batch(frames)]
    cpu_flow = OpticalFlow(device=get_device("cpu"))
    np.testing.assert_allclose(actual, [cpu_flow.push(frame).energy for frame in frames], rtol=0.01)


def test_caller_can_reuse_its_buffer(device):
    flow, buffer = OpticalFlow(device=device), np.empty((48, 64, 3), np.uint8)
    frames = []
    for image in CLIPS["b"][:3]:
        buffer[...] = image[..., None]
        frames.append(Frame(buffer))
    assert [motion.energy > 0 for motion in flow.push_batch(frames)] == [False, True, True]
