"""Building blocks that import nothing else from this layer: messages, errors, files and threads."""
