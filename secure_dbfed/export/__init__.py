"""A finished model as one ONNX file. The only importer of onnx."""
