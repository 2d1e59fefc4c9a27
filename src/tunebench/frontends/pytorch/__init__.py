"""Takes a PyTorch module, or a transformers or timm checkpoint, by exporting it to ONNX.

`record`, `network` and `exported_checkpoints` run without PyTorch. docs/pytorch.md has the rules.
"""
