"""Capture: reads each source on its own thread, and sends its frames into the pipeline."""
