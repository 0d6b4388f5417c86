"""The implementation of `train`, `adopt` and `reproduce`."""
