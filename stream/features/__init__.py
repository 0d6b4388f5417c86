"""Thumbnails of frames, feature vectors of thumbnails, and the distances between them."""
