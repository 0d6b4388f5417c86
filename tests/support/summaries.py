"""Reading back what `flowprofile summarize` wrote."""

from hashlib import sha256

import cv2
import numpy as np


def read_png(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)[:, :, ::-1]


def hash_files(directory):
    """A digest of each visible file, by its path within the directory."""
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {
        path.relative_to(directory).as_posix(): sha256(path.read_bytes()).hexdigest()
        for path in paths
    }
