# The default models with seeded weights, which need no network.
models:
  - {id: resnet18, source: "builtin://resnet18"}
  - {id: minilm, source: "builtin://minilm", sequence_length: 128}
  - {id: segmentation, source: "builtin://segmentation"}
  - {id: embedding, source: "builtin://embedding"}
