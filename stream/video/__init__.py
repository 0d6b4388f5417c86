"""Video input: opens a source, decodes it, and builds timed RGB frames."""
