"""A model for places that have no fastlr: a folder that needs only NumPy, or an ONNX file."""
