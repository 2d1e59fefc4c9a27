# SmolLM2-135M's architecture beside PyTorch.
models:
  - {id: smollm2, source: "builtin://smollm2"}
backends: [cuda, library, torch, torch-compile]
batches: [1]
math: [fp16]
prompt_tokens: [512]
generated_tokens: [128]
repetitions: 7
energy_seconds: 0
