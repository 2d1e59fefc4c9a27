"""The config's schema: each key with its type, description, flag and default.

A field with a `Key` is a key of the config. The reader works out the other fields.
"""

from dataclasses import MISSING, Field, dataclass, field, fields
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from msgspec import Meta

from tunebench.ir.precision import PRECISIONS, Math

# The panels of `tunebench tune --help`.
WHAT, LANGUAGE, BUDGET = "What to tune", "Language models", "What to recommend"
WHERE, GUARDS = "Where the results go", "Guards and method"

NAME_RULE = "a name of letters, digits, '.', '_' and '-' that starts with a letter or digit"
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}\Z", title=NAME_RULE)]
Text = Annotated[str, Meta(min_length=1, title="a name or a path")]
Count = Annotated[int, Meta(ge=1, le=10**15, title="a whole number from 1 to 10^15")]
Whole = Annotated[int, Meta(ge=0, le=10**15, title="a whole number from 0 to 10^15")]
Positive = Annotated[float, Meta(gt=0, title="a number above 0")]
Amount = Annotated[float, Meta(ge=0, title="a number of 0 or more")]
Auto = Literal["auto"]
Objective = Literal["throughput", "latency", "energy"]
PathKind = Literal["path", "source", "plugin", "program"]

GPU_MATHS = ", ".join(math for math, each in PRECISIONS.items() if each.automatic)
CPU_MATHS = ", ".join(math for math, each in PRECISIONS.items() if not each.tensor_cores)


@dataclass(frozen=True)
class Key:
    description: str
    panel: str | None = None
    """Where `tune --help` shows its flag. With none, it has no flag."""
    flags: str = ""
    """With spaces between, where the flag is not named as the key is."""
    path: PathKind | None = None
    any_case: bool = False
    required: bool = False
    """Whether it is an error to leave its value out."""


@dataclass(frozen=True)
class Budget:
    """What a recommendation is to aim for, and its limits."""

    objective: Annotated[
        Objective | None, Key("What to be best at; throughput by default.", BUDGET)
    ] = None
    max_latency_ms: Annotated[
        Positive | None, Key("The limit on the p95 device time of one batch.", BUDGET)
    ] = None
    max_memory_mib: Annotated[Positive | None, Key("The limit on memory.", BUDGET)] = None
    max_error: Annotated[
        Positive | None, Key("The limit on the whole model's relative error.", BUDGET)
    ] = None


@dataclass(frozen=True)
class ModelSettings:
    """An entry of `models`. Its flags apply to each SOURCE on the command line."""

    id: Annotated[Name, Key("Its name in the results. By default it comes from the source.")]
    source: Annotated[
        Text,
        Key(
            "hf://repo, builtin://name, a folder, or a .safetensors, .onnx or .gguf file.",
            path="source",
            required=True,
        ),
    ]
    task: Annotated[
        Literal["auto", "features", "embedding"],
        Key("What a model computes: what its config.json names, or features for no head.", WHAT),
    ] = "auto"
    architecture: Annotated[
        Text | None, Key("What a checkpoint with no config.json is, such as resnet50.", WHAT)
    ] = None
    math: Annotated[tuple[Math, ...] | None, Key("Replaces the run's list.")] = None
    batches: Annotated[tuple[Count, ...] | None, Key("Replaces the run's list.")] = None
    prompt_tokens: Annotated[tuple[Whole, ...] | None, Key("Replaces the run's list.")] = None
    generated_tokens: Annotated[tuple[Whole, ...] | None, Key("Replaces the run's list.")] = None
    sequence_length: Annotated[Count | None, Key("Tokens of a text encoder.", WHAT)] = None
    image_size: Annotated[Count | None, Key("Pixels along each side of an image.")] = None
    dimensions: Annotated[
        tuple[tuple[str, Count], ...],
        Key("The size of a dynamic dimension of an ONNX model.", WHAT, "--dimension"),
    ] = ()
    samples: Annotated[
        Text | None,
        Key("Your own inputs to judge errors on, as .npy or .safetensors.", BUDGET, path="path"),
    ] = None
    name: Annotated[str | None, Key("A longer name for the table of language models.")] = None
    gguf: Annotated[
        tuple[Text, ...], Key("The same model as a GGUF file.", LANGUAGE, path="source")
    ] = ()
    devices: Annotated[
        tuple[Literal["cpu", "cuda", "metal"], ...], Key("Where its GGUF files are run.")
    ] = ()
    estimated_ram_gb: Annotated[Positive | None, Key("The RAM that a GGUF file needs.")] = None

    id_given: bool = False
    """Whether the user chose the id."""
    usual_math: Math | None = None
    """Taken when no math is asked for, if the device has it."""


@dataclass(frozen=True)
class NodeKind:
    """An entry of `targets`: one kind of node of a cluster."""

    name: Annotated[Name, Key("Its name in the logs.", required=True)]
    partition: Annotated[Name | None, Key("The partition or queue.")] = None
    constraint: Annotated[Text | None, Key("Slurm's expression of node features.")] = None
    gpu_type: Annotated[Name | None, Key("The scheduler's name for the kind of card.")] = None
    account: Annotated[Name | None, Key("The account to charge.")] = None
    label: Annotated[Name | None, Key("Added to the host's name.")] = None
    backends: Annotated[tuple[str, ...] | None, Key("Replaces the run's.", any_case=True)] = None
    cpus: Annotated[Count, Key("The cores of each job.")] = 4
    max_memory_mb: Annotated[Count | None, Key("The most memory that a job asks for.")] = None
    max_minutes: Annotated[Count | None, Key("The most time that a job asks for.")] = None
    jobs_per_submission: Annotated[Count, Key("How many jobs share one wait in the queue.")] = 1


@dataclass(frozen=True)
class Shorthands:
    """Top-level keys that the reader turns into fields of `Settings`."""

    id: Annotated[
        tuple[str, ...], Key("Tune only these models. With one SOURCE, it names that.", WHAT)
    ] = ()
    models_dir: Annotated[
        str | None,
        Key("A folder with the two speaker models.", WHAT, "--models-dir --models", "path"),
    ] = None
    segmentation_math: Annotated[
        tuple[Math, ...] | Auto, Key("For the model with the id segmentation.", WHAT)
    ] = "auto"
    embedding_math: Annotated[
        tuple[Math, ...] | Auto, Key("For the model with the id embedding.", WHAT)
    ] = "auto"
    include_library: Annotated[bool | None, Key("The opposite of driver_only.")] = None
    threads: Annotated[
        Count | Auto, Key("For the cpu backend and for compiling. auto is all cores.", GUARDS)
    ] = "auto"


@dataclass(frozen=True)
class Settings:
    """A run's settings, once read and checked."""

    models: Annotated[tuple[ModelSettings, ...], Key("The models to tune.", required=True)]
    threads: int
    budget: Budget
    targets: Annotated[
        tuple[NodeKind, ...], Key("The kinds of node of a cluster. With none, this machine.")
    ] = ()
    batches: Annotated[
        tuple[Count, ...] | Auto, Key("Batch sizes, as in 1,8,32.", WHAT, "--batch")
    ] = "auto"
    math: Annotated[
        tuple[Math, ...] | Auto,
        Key(f"Precisions. auto is {GPU_MATHS} on a GPU, and {CPU_MATHS} on the CPU.", WHAT),
    ] = "auto"
    backends: Annotated[
        tuple[str, ...] | Auto,
        Key("`tunebench doctor` lists the choices.", WHAT, "--backend", any_case=True),
    ] = "auto"
    plugins: Annotated[
        tuple[Text, ...], Key("A plugin's .py file or module.", WHAT, "--plugin", "plugin")
    ] = ()
    max_autotune: Annotated[bool, Key("Have torch.compile try max-autotune too.", WHAT)] = False
    driver_only: Annotated[
        bool,
        Key("Leave out cuDNN and cuBLAS, or use them.", WHAT, "--driver-only/--include-library"),
    ] = False
    device: Annotated[
        Whole | Auto, Key("The CUDA index of the GPU. auto is each kind of card.", WHAT)
    ] = "auto"
    tier: Annotated[str, Key("Force a kernel tier, such as sm80.", WHAT, any_case=True)] = "auto"
    prompt_tokens: Annotated[
        tuple[Whole, ...], Key("Tokens of each prompt; 0 for none.", LANGUAGE, "-p --n-prompt")
    ] = (512,)
    generated_tokens: Annotated[
        tuple[Whole, ...], Key("Tokens of each generation; 0 for none.", LANGUAGE, "-n --n-gen")
    ] = (128,)
    repetitions: Annotated[
        Count | None, Key("How often to time each workload.", LANGUAGE, "-r --repetitions")
    ] = None
    llama_bench: Annotated[
        str | None,
        Key("The llama-bench program or its folder, if not on the PATH.", LANGUAGE, path="program"),
    ] = None
    results: Annotated[Text, Key("The results folder.", WHERE, path="path")] = "results"
    output: Annotated[
        str | None,
        Key("Also write the plan to this file, or several to this folder.", WHERE, path="path"),
    ] = None
    label: Annotated[Name | None, Key("Added to the host's name.", WHERE)] = None
    dry_run: Annotated[bool, Key("Measure and print, but keep no results.", WHERE)] = False
    remeasure: Annotated[bool, Key("Measure even what is up to date.", GUARDS)] = False
    fit_host: Annotated[bool, Key("Skip jobs that will not fit in memory.", GUARDS)] = False
    skip_missing: Annotated[bool, Key("Skip models whose weights are absent.", GUARDS)] = False
    max_load: Annotated[
        Amount, Key("The share of cores that others may use; 0 turns the guard off.", GUARDS)
    ] = 0.75
    max_wait: Annotated[Amount, Key("Seconds to wait for a quiet host.", GUARDS)] = 30
    cache: Annotated[
        Literal["hot", "cold"], Key("cold empties the L2 cache before each launch.", GUARDS)
    ] = "hot"
    candidates: Annotated[
        Count, Key("How many to measure for each backend and boundary.", GUARDS)
    ] = 12
    time_budget: Annotated[
        Positive | None, Key("Seconds that the run may spend searching.", GUARDS)
    ] = None
    energy_seconds: Annotated[
        float,
        Meta(ge=0, le=60, title="a number from 0 to 60"),
        Key("How long to run each plan for its energy; 0 for not at all.", GUARDS),
    ] = 1
    ceilings: Annotated[
        bool, Key("Measure the host's rates for the roofline.", GUARDS, "--ceilings/--no-ceilings")
    ] = True
    timeout: Annotated[
        float,
        Meta(gt=0, le=86400, title="a number above 0, up to 86400"),
        Key("Seconds after which a candidate counts as hung.", GUARDS),
    ] = 120
    given_keys: tuple[str, ...] = field(default=(), compare=False)
    """The keys that the user set, so that one which has no effect can be pointed out."""

    @property
    def ids(self) -> set[str]:
        return {model.id for model in self.models}


class Option(NamedTuple):
    """A key as the reader and the command line need it."""

    key: Key
    kind: Any
    """The type of its value, or of each item of a list."""
    is_list: bool
    default: Any
    flags: list[str]

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def base_type(self) -> Any:
        return get_args(self.kind)[0] if get_origin(self.kind) is Annotated else self.kind


def _option(of: Field[Any]) -> Option:
    kind, *limits, key = get_args(of.type)
    if get_origin(kind) in (Union, UnionType):  # The other member is None or auto.
        kind = get_args(kind)[0]
    is_list = get_origin(kind) is tuple
    kind = get_args(kind)[0] if is_list else kind
    default = None if of.default is MISSING else of.default
    flags = key.flags.split() or ["--" + of.name.replace("_", "-")]
    return Option(key, Annotated[kind, *limits] if limits else kind, is_list, default, flags)


def options_of(*sections: Any) -> dict[str, Option]:
    keys = (each for one in sections for each in fields(one) if get_origin(each.type) is Annotated)
    return {each.name: _option(each) for each in keys}


OPTIONS = options_of(Settings, Shorthands, Budget)
"""The top-level keys."""
MODEL_OPTIONS = options_of(ModelSettings)
