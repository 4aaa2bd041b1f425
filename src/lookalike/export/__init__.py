"""Models and segmenters as ONNX files, for use without PyTorch."""
