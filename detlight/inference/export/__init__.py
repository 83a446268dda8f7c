"""One file, ONNX or torch.export, that detects without detlight. It is a trace of the plain model."""
