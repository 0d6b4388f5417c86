"""Classification of summaries with an ONNX model. Nothing here needs PyTorch."""
