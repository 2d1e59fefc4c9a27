"""The config's schema: each key with its type, default, description and flag.

A field made by `key` is a key of the config. The reader works out the other fields.
"""

from dataclasses import MISSING, dataclass, field, fields, replace
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import Meta

from tunebench.ir.precision import PRECISIONS, Math

# The panels of `tunebench tune --help`.
WHAT, LANGUAGE, BUDGET = "What to tune", "Language models", "What to recommend"
WHERE, GUARDS = "Where the results go", "Guards and method"

NAME_RULE = "a name of letters, digits, '.', '_' and '-' that starts with a letter or digit"
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}\Z", title=NAME_RULE)]
Text = Annotated[str, Meta(min_length=1, title="a name or a path")]
Count = Annotated[int, Meta(ge=1, le=10**15, title="a whole number from 1 to 10^15")]
Size = Annotated[int, Meta(ge=0, le=10**15, title="a whole number from 0 to 10^15")]
Whole = Annotated[int, Meta(ge=0, le=10**15, title="a whole number from 0 to 10^15")]
Positive = Annotated[float, Meta(gt=0, title="a number above 0")]
Share = Annotated[float, Meta(gt=0, le=1, title="a number above 0, up to 1")]
Amount = Annotated[float, Meta(ge=0, title="a number of 0 or more")]
Timeout = Annotated[float, Meta(gt=0, le=86400, title="a number above 0, up to 86400")]
UpToAMinute = Annotated[float, Meta(ge=0, le=60, title="a number from 0 to 60")]
Auto = Literal["auto"]
Objective = Literal["throughput", "latency", "energy"]
Task = Literal["auto", "features", "embedding"]
PathKind = Literal["path", "source", "plugin", "program"]

GPU_MATHS = ", ".join(math for math, each in PRECISIONS.items() if each.automatic)
CPU_MATHS = ", ".join(math for math, each in PRECISIONS.items() if not each.tensor_cores)
ACCURACY_LIMITS = {
    "max_error": "an error",
    "min_agreement": "a top-1 agreement",
    "min_cosine": "a cosine",
}


@dataclass(frozen=True)
class Option:
    """A key of the config, as the reader and the command line need it."""

    default: Any
    description: str
    panel: str | None = None
    """Where `tune --help` shows its flag. With none, it has no flag."""
    flags: str = ""
    """With spaces between. By default the flag is named as the key is."""
    path: PathKind | None = None
    any_case: bool = False
    kind: Any = None
    """The type of its value, or of each item of a list."""
    is_list: bool = False

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def base_type(self) -> Any:
        return get_args(self.kind)[0] if get_origin(self.kind) is Annotated else self.kind


def key(default: Any, *about: Any, **more: Any) -> Any:
    """Takes the fields of `Option`. A key whose default is MISSING must have a value."""
    return field(default=default, metadata={Option: Option(default, *about, **more)})


def options_of(*sections: Any) -> dict[str, Option]:
    options = {}
    for each in (each for one in sections for each in fields(one) if each.metadata):
        # A union's first member says what it holds. The other is None or auto.
        kind = get_args(each.type)[0] if get_origin(each.type) in (Union, UnionType) else each.type
        is_list, option = get_origin(kind) is tuple, each.metadata[Option]
        kind = get_args(kind)[0] if is_list else kind
        flags = option.flags or "--" + each.name.replace("_", "-")
        options[each.name] = replace(option, flags=flags, kind=kind, is_list=is_list)
    return options


@dataclass(frozen=True)
class Budget:
    """What a recommendation is to aim for, and its limits."""

    objective: Objective | None = key(None, "What to be best at; throughput by default.", BUDGET)
    max_latency_ms: Positive | None = key(None, "The limit on a batch's p95 device time.", BUDGET)
    max_memory_mib: Positive | None = key(None, "The limit on memory.", BUDGET)
    max_error: Positive | None = key(None, "The limit on the model's relative error.", BUDGET)
    min_agreement: Share | None = key(None, "The least top-1 agreement on your samples.", BUDGET)
    min_cosine: Share | None = key(None, "The least cosine of your samples' embeddings.", BUDGET)

    @property
    def has_floor(self) -> bool:
        """Whether it limits a figure that only the user's samples can give."""
        return bool(self.min_agreement or self.min_cosine)

    @property
    def accuracy_limits(self) -> dict[str, float]:
        """Those that are set, of the ones that a mixed plan can help to meet."""
        return {name: limit for name in ACCURACY_LIMITS if (limit := getattr(self, name))}


@dataclass(frozen=True)
class ModelSettings:
    """An entry of `models`. Its flags apply to each SOURCE on the command line."""

    source: Text = key(
        MISSING,
        "hf://repo, builtin://name, a folder, or a .safetensors, .onnx or .gguf file.",
        path="source",
    )
    id: Name = key("model", "Its name in the results. By default it comes from the source.")
    task: Task = key("auto", "auto (config.json's head), features (none) or embedding.", WHAT)
    architecture: Text | None = key(None, "What a checkpoint with no config.json is.", WHAT)
    math: tuple[Math, ...] | None = key(None, "Replaces the run's list.")
    batches: tuple[Count, ...] | None = key(None, "Replaces the run's list.")
    prompt_tokens: tuple[Whole, ...] | None = key(None, "Replaces the run's list.")
    generated_tokens: tuple[Whole, ...] | None = key(None, "Replaces the run's list.")
    depth: tuple[Whole, ...] | None = key(None, "Replaces the run's list.")
    sequence_length: tuple[Count, ...] = key((), "Tokens of a text encoder, as in 32,128.", WHAT)
    image_size: tuple[Count, ...] = key((), "Pixels along each side of a square image.", WHAT)
    dimensions: tuple[tuple[tuple[str, Size], ...], ...] = key(
        (), "The sizes of a dynamic dimension of an ONNX model.", WHAT, "--dimension"
    )
    samples: Text | None = key(
        None, "Your own inputs to judge quality on, as .npy or .safetensors.", BUDGET, path="path"
    )
    module: Text | None = key(
        None, "The pickle that `tunebench.tune` makes for the PyTorch peers to run.", path="path"
    )
    name: str | None = key(None, "A longer name for the table of language models.")
    gguf: tuple[Text, ...] = key((), "The same model as a GGUF file.", LANGUAGE, path="source")
    devices: tuple[Literal["cpu", "cuda", "metal"], ...] = key((), "Where its GGUF files are run.")
    estimated_ram_gb: Positive | None = key(None, "The RAM that a GGUF file needs.")

    id_given: bool = False
    """Whether the user chose the id."""
    usual_math: Math | None = None
    """Taken when no math is asked for, if the device has it."""


@dataclass(frozen=True)
class NodeKind:
    """An entry of `targets`: one kind of node of a cluster."""

    name: Name = key(MISSING, "Its name in the logs.")
    partition: Name | None = key(None, "The partition or queue.")
    constraint: Text | None = key(None, "Slurm's expression of node features.")
    gpu_type: Name | None = key(None, "The scheduler's name for the kind of card.")
    account: Name | None = key(None, "The account to charge.")
    label: Name | None = key(None, "Added to the host's name.")
    backends: tuple[str, ...] | None = key(None, "Replaces the run's list.", any_case=True)
    cpus: Count = key(4, "The cores of each job.")
    max_memory_mb: Count | None = key(None, "The most memory that a job asks for.")
    max_minutes: Count | None = key(None, "The most time that a job asks for.")
    jobs_per_submission: Count = key(1, "How many jobs share one wait in the queue.")


@dataclass(frozen=True)
class Shorthands:
    """Top-level keys that the reader turns into fields of `Settings`."""

    id: tuple[str, ...] = key((), "Tune only these models. With one SOURCE, it names that.", WHAT)
    models_dir: str | None = key(
        None, "A folder with the two speaker models.", WHAT, "--models-dir --models", path="path"
    )
    segmentation_math: tuple[Math, ...] | Auto = key("auto", "For the model segmentation.", WHAT)
    embedding_math: tuple[Math, ...] | Auto = key("auto", "For the model embedding.", WHAT)
    include_library: bool | None = key(None, "The opposite of driver_only.")
    threads: Count | Auto = key("auto", "For the cpu backend and for compiling.", GUARDS)


@dataclass(frozen=True)
class Settings:
    """A run's settings, once read and checked."""

    threads: int
    budget: Budget
    models: tuple[ModelSettings, ...] = key(MISSING, "The models to tune.")
    targets: tuple[NodeKind, ...] = key((), "A cluster's kinds of node. With none, this machine.")
    batches: tuple[Count, ...] | Auto = key("auto", "Batch sizes, as in 1,8,32.", WHAT, "--batch")
    math: tuple[Math, ...] | Auto = key(
        "auto", f"Precisions. By default {GPU_MATHS} on a GPU, and {CPU_MATHS} on the CPU.", WHAT
    )
    backends: tuple[str, ...] | Auto = key(
        "auto", "Any that `tunebench doctor` lists.", WHAT, "--backend", any_case=True
    )
    plugins: tuple[Text, ...] = key((), "A .py file or a module.", WHAT, "--plugin", path="plugin")
    max_autotune: bool = key(False, "Have torch.compile try max-autotune too.", WHAT)
    driver_only: bool = key(
        False, "Leave out cuDNN and cuBLAS, or use them.", WHAT, "--driver-only/--include-library"
    )
    device: Whole | Auto = key("auto", "A GPU's CUDA index. By default, each kind of card.", WHAT)
    tier: str = key("auto", "Force a kernel tier, such as sm80.", WHAT, any_case=True)
    prompt_tokens: tuple[Whole, ...] = key(
        (512,), "Tokens of each prompt; 0 for none.", LANGUAGE, "-p --n-prompt"
    )
    generated_tokens: tuple[Whole, ...] = key(
        (128,), "Tokens of each generation; 0 for none.", LANGUAGE, "-n --n-gen"
    )
    depth: tuple[Whole, ...] = key(
        (0,), "Tokens that are in the cache before each workload.", LANGUAGE, "-d --n-depth"
    )
    repetitions: Count | None = key(None, "Timings of each workload.", LANGUAGE, "-r --repetitions")
    llama_bench: str | None = key(
        None, "The llama-bench program or its folder, if not on the PATH.", LANGUAGE, path="program"
    )
    results: Text = key("results", "The results folder.", WHERE, path="path")
    output: str | None = key(
        None, "Also write the plan to this file, or several to this folder.", WHERE, path="path"
    )
    label: Name | None = key(None, "Added to the host's name.", WHERE)
    dry_run: bool = key(False, "Measure and print, but keep no results.", WHERE)
    remeasure: bool = key(False, "Measure even what is up to date.", GUARDS)
    fit_host: bool = key(False, "Skip jobs that will not fit in memory.", GUARDS)
    skip_missing: bool = key(False, "Skip models whose weights are absent.", GUARDS)
    max_load: Amount = key(0.75, "The share of cores that others may use; 0 for no guard.", GUARDS)
    max_wait: Amount = key(30, "Seconds to wait for a quiet host.", GUARDS)
    cache: Literal["hot", "cold"] = key("hot", "cold empties L2 before each timed launch.", GUARDS)
    candidates: Count = key(12, "How many to measure for each backend and boundary.", GUARDS)
    time_budget: Positive | None = key(None, "Seconds that the run may spend searching.", GUARDS)
    energy_seconds: UpToAMinute = key(1, "How long to measure a plan's energy; 0 to skip.", GUARDS)
    ceilings: bool = key(
        True, "Measure the host's rates for the roofline.", GUARDS, "--ceilings/--no-ceilings"
    )
    timeout: Timeout = key(120, "Seconds after which a candidate counts as hung.", GUARDS)
    given_keys: tuple[str, ...] = field(default=(), compare=False)
    """The keys that the user set, so that one which has no effect can be pointed out."""

    @property
    def ids(self) -> set[str]:
        return {model.id for model in self.models}


OPTIONS = options_of(Settings, Shorthands, Budget)
"""The top-level keys."""
MODEL_OPTIONS = options_of(ModelSettings)
