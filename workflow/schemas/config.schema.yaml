$schema: "https://json-schema.org/draft/2020-12/schema"
description: The settings of a tunebench run.
type: object
additionalProperties: false

$defs:
  name: {type: string, pattern: '^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$(?!\n)'}
  count: {type: integer, minimum: 1, maximum: 1000000000000000}
  math: {enum: [fp32, tf32, fp16, bf16]}
  limit: {type: [number, "null"], exclusiveMinimum: 0}
  backends: {type: array, minItems: 1, items: {type: string}}
  maths: {type: array, minItems: 1, items: {$ref: "#/$defs/math"}}
  batches: {type: array, minItems: 1, items: {$ref: "#/$defs/count"}}
  tokens: {type: array, minItems: 1, items: {type: integer, minimum: 0}}

properties:
  models:
    description: The models to tune. A list in your file replaces the default one.
    type: array
    minItems: 1
    items:
      type: object
      additionalProperties: false
      required: [source]
      properties:
        id: {$ref: "#/$defs/name", description: Its name in the results. By default it comes from the source.}
        source: {type: string, minLength: 1, description: "hf://repo[@revision][/file], builtin://name, a folder or a file."}
        task: {enum: [auto, features, embedding], description: "What it computes. `auto` is what its config.json names, with the task's head; `features` is the last hidden state."}
        architecture: {type: string, minLength: 1, description: "What a checkpoint with no config.json is, such as resnet50."}
        math: {$ref: "#/$defs/maths", description: Replaces the top-level list for this model.}
        batches: {$ref: "#/$defs/batches", description: Replaces the top-level list for this model.}
        sequence_length: {$ref: "#/$defs/count", description: Tokens of a text encoder; 128 by default.}
        image_size: {$ref: "#/$defs/count", description: Pixels along each side for a ResNet; 224 by default.}
        dimensions:
          description: The size of each dynamic dimension of an ONNX model, by its name.
          type: object
          additionalProperties: {$ref: "#/$defs/count"}
        prompt_tokens: {$ref: "#/$defs/tokens", description: Replaces the top-level list for this decoder.}
        generated_tokens: {$ref: "#/$defs/tokens", description: Replaces the top-level list for this decoder.}
        name: {type: string, description: A longer name for the ledger.}
        gguf: {type: array, minItems: 1, items: {type: string, minLength: 1}, description: The same model as GGUF files for llama-cpp to time.}
        devices: {type: array, minItems: 1, items: {enum: [cpu, cuda, metal]}, description: Where llama-cpp runs it. A device that the host lacks is skipped.}
        estimated_ram_gb: {$ref: "#/$defs/limit", description: What llama-cpp needs for it. By default that follows from the file's size.}
        samples: {type: string, minLength: 1, description: Your own inputs as .npy or .safetensors. Errors are then judged on them.}
  targets:
    description: The kinds of node to tune on a cluster. With none, this machine is tuned.
    type: array
    default: []
    items:
      type: object
      additionalProperties: false
      required: [name]
      properties:
        name: {$ref: "#/$defs/name", description: Its name in the logs.}
        partition: {$ref: "#/$defs/name", description: The partition or queue.}
        constraint: {type: string, minLength: 1, description: Slurm's expression of node features.}
        gpu_type: {$ref: "#/$defs/name", description: The scheduler's name for the kind of card.}
        account: {$ref: "#/$defs/name", description: The account to charge.}
        label: {$ref: "#/$defs/name", description: Added to the host's name to keep it apart from like targets.}
        backends: {$ref: "#/$defs/backends", description: Replaces the top-level list. With cpu alone no GPU is asked for.}
        cpus: {$ref: "#/$defs/count", description: The cores of each job; 4 by default.}
        max_memory_mb: {$ref: "#/$defs/count", description: The most memory that a job may ask for.}
        max_minutes: {$ref: "#/$defs/count", description: The most time that a job may ask for.}
        jobs_per_submission: {$ref: "#/$defs/count", description: How many jobs share one wait in the queue; 1 by default.}
  models_dir:
    description: A folder with the two speaker models, which then replace the default models.
    type: [string, "null"]
    default: null
  segmentation_math:
    description: The math of the model with id `segmentation`. With `models_dir` it is fp32 by default.
    anyOf: [{$ref: "#/$defs/maths"}, {const: auto}]
    default: auto
  embedding_math:
    description: The math of the model with id `embedding`. With `models_dir` it is tf32 by default.
    anyOf: [{$ref: "#/$defs/maths"}, {const: auto}]
    default: auto
  id:
    description: Tune only the models with these ids, and leave other results alone.
    type: array
    items: {type: string}
    default: []
  backends:
    description: "`auto` is cuda and library with a usable GPU, else cpu, and any installed peer that reads a model's file. The PyTorch peers run only when named."
    anyOf: [{$ref: "#/$defs/backends"}, {const: auto}]
    default: auto
  plugins:
    description: Kernels and backends of your own, each as a .py file or a module's name.
    type: array
    items: {type: string, minLength: 1}
    default: []
  batches:
    description: "`auto` is 1, 8 and 32 on a GPU, and 1 on the CPU."
    anyOf: [{$ref: "#/$defs/batches"}, {const: auto}]
    default: auto
  math:
    description: "`auto` is fp32, tf32 and fp16 on a GPU, and fp32 on the CPU."
    anyOf: [{$ref: "#/$defs/maths"}, {const: auto}]
    default: auto
  prompt_tokens:
    description: Each N is a decoder's workload ppN, one pass over N tokens. 0 is none.
    $ref: "#/$defs/tokens"
    default: [512]
  generated_tokens:
    description: Each N is a decoder's workload tgN, N steps of one token. 0 is none.
    $ref: "#/$defs/tokens"
    default: [128]
  repetitions:
    description: How many times each engine is timed on a decoder's workload. With none, until the median is precise.
    anyOf: [{$ref: "#/$defs/count"}, {type: "null"}]
    default: null
  llama_bench:
    description: The llama-bench program, or its folder. With none, it is sought on the PATH.
    type: [string, "null"]
    default: null
  driver_only:
    description: Use our own kernels alone, so that neither cuDNN nor cuBLAS is needed.
    type: boolean
    default: false
  include_library:
    description: The opposite of `driver_only`.
    type: boolean
    default: true
  device:
    description: The CUDA index of the GPU to tune. `auto` tunes each kind of visible card.
    anyOf: [{type: integer, minimum: 0}, {const: auto}]
    default: auto
  tier:
    description: The kernel tier, which is sm75, sm80, sm90 or sm120. `auto` is the card's own.
    type: string
    default: auto
  label:
    description: Added to the host's name, to keep like machines apart.
    anyOf: [{$ref: "#/$defs/name"}, {type: "null"}]
    default: null
  threads:
    description: For the cpu backend and for compiling, whatever `--cores` says. `auto` is all cores.
    anyOf: [{$ref: "#/$defs/count"}, {const: auto}]
    default: auto
  candidates:
    description: How many of a backend's best guesses are measured for each boundary.
    $ref: "#/$defs/count"
    default: 12
  time_budget:
    description: Seconds that a run may spend searching. Each boundary's first guess is always measured.
    $ref: "#/$defs/limit"
    default: null
  energy_seconds:
    description: How long each plan and peer runs to measure its energy on a GPU. 0 leaves that out.
    type: number
    minimum: 0
    maximum: 60
    default: 1
  ceilings:
    description: Measure each host's bandwidth and arithmetic rates, for the report's roofline.
    type: boolean
    default: true
  objective:
    description: What the recommendation is to be best at. With none, it is throughput.
    enum: [throughput, latency, energy, null]
    default: null
  max_latency_ms:
    description: The recommendation's limit on the p95 device time of one batch.
    $ref: "#/$defs/limit"
    default: null
  max_memory_mib:
    description: The recommendation's limit on memory.
    $ref: "#/$defs/limit"
    default: null
  max_error:
    description: The recommendation's limit on the whole model's relative error. With fp32 and tf32, it also has a mixed plan made.
    $ref: "#/$defs/limit"
    default: null
  max_autotune:
    description: Have the torch-compile backend try max-autotune too, which compiles for minutes.
    type: boolean
    default: false
  cache:
    description: Whether the L2 cache is left as it is, or emptied before each timed launch.
    enum: [hot, cold]
    default: hot
  timeout:
    description: Seconds after which a candidate counts as hung.
    type: number
    exclusiveMinimum: 0
    maximum: 86400
    default: 120
  max_load:
    description: The share of the cores that others may keep busy. 0 turns the quiet-host guard off.
    type: number
    minimum: 0
    default: 0.75
  max_wait:
    description: Seconds to wait for a quiet host before a job is skipped.
    type: number
    minimum: 0
    default: 30
  fit_host:
    description: Skip jobs that will not fit in RAM, the container's limit or GPU memory.
    type: boolean
    default: false
  skip_missing:
    description: Skip models whose weights are absent. Otherwise they are an error.
    type: boolean
    default: false
  remeasure:
    description: Measure even what is up to date.
    type: boolean
    default: false
  dry_run:
    description: Measure and print, but keep no results.
    type: boolean
    default: false
  results:
    description: The results folder. By default it is in the working folder.
    type: string
    minLength: 1
    default: results
  output:
    description: Also write the plan here. It is a file for one model, and a folder for several.
    type: [string, "null"]
    default: null
