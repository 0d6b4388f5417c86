"""The settings of a pipeline: their schema, validation and TOML loader.

`--help` imports this package, so NumPy, OpenCV and the extras are imported only where needed.
"""
