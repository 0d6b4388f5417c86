"""Nodes that deliver results: camera status, the ZeroMQ publisher and the image recorder."""
