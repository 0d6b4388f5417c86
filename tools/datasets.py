"""Loaders for the public data sets COIL-20 and Weizmann, which come as MATLAB files."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from flowprofile.stream.errors import InputError


def load_coil20(data_directory: Path) -> np.ndarray:
    """Return (20, 72, 32, 32) float32 images from 0 to 1: 20 objects, rotated in steps of 5°."""
    poses = _load_matlab_variable(data_directory / "coil20" / "COIL20.mat", "fea")
    return poses.reshape(20, 72, 32, 32).swapaxes(2, 3).astype(np.float32)


def load_weizmann_masks(data_directory: Path, *, centered: bool = False) -> dict[str, np.ndarray]:
    """Return (n, H, W) uint8 silhouettes of 0 and 255, by names such as "daria_walk"."""
    variable = "aligned_masks" if centered else "original_masks"
    clips = _load_matlab_variable(data_directory / "weizmann" / "mask.mat", variable)[0, 0]
    return {
        name: np.ascontiguousarray(np.moveaxis(clips[name] > 0, 2, 0) * np.uint8(255))
        for name in clips.dtype.names
    }


def _load_matlab_variable(path: Path, name: str) -> Any:
    try:
        with path.open("rb") as file:
            return loadmat(file, variable_names=[name])[name]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (KeyError, ValueError, MatReadError) as error:
        raise InputError(f"{path} is not a MATLAB file with the variable '{name}'") from error
