"""Runs the nodes of one process: queues, threads and lifecycle. It knows no concrete node."""
