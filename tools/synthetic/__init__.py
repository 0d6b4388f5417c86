"""Synthetic video with known ground truth: scenes, the video writer and an RTSP test server."""
