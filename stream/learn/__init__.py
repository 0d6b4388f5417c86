"""Training of a summary classifier, and a PyTorch dataset for custom training loops."""
