"""Multi-Kernel Representation (MKR): embeddings of clips, and of a sliding window."""
