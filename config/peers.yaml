# The default models, each beside PyTorch.
models:
  - {id: resnet18, source: "hf://timm/resnet18.a1_in1k"}
  - {id: minilm, source: "hf://sentence-transformers/all-MiniLM-L6-v2", sequence_length: 128}
  - {id: segmentation, source: "builtin://segmentation", math: [fp32, tf32]}
  - {id: embedding, source: "builtin://embedding"}
backends: [cuda, library, torch, torch-compile]
batches: [1, 32]
math: [tf32, fp16]
