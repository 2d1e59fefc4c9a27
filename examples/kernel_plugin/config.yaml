# tunebench tune --config examples/kernel_plugin/config.yaml     (needs a GPU)
plugins: [warp_linear.py]
models:
  - {id: resnet18, source: "builtin://resnet18"}
batches: [1]
math: [fp16]
