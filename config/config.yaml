# config/README.md lists every setting.
models:
  - {id: resnet18, source: "hf://timm/resnet18.a1_in1k"}
  - {id: minilm, source: "hf://sentence-transformers/all-MiniLM-L6-v2", sequence_length: 128}
  - {id: segmentation, source: "builtin://segmentation"}
  - {id: embedding, source: "builtin://embedding"}
