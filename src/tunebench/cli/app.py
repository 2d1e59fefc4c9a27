"""The command line. Each command imports what it needs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from tunebench import __version__
from tunebench.errors import ConfigError, TunebenchError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

WHAT, WHERE, GUARDS = "What to tune", "Where the results go", "Guards and method"
BUDGET, LANGUAGE = "What to recommend", "Language models"
LLAMA_BENCH_HELP = "The llama-bench program, if it is not on the PATH."
SOURCE_HELP = "hf://repo, builtin://name, a folder, or a .safetensors, .onnx or .gguf file."


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tunebench {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Find the fastest correct way to run a model on each of your GPUs."""


def _option(panel: str, text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False)


def _dimensions(flags: list[str] | None) -> dict[str, int] | None:
    sizes: dict[str, int] = {}
    for flag in flags or ():
        name, _, size = (part.strip() for part in flag.rpartition("="))
        if not (name and size.isdecimal()):
            raise ConfigError(f"--dimension takes NAME=SIZE, such as height=256, not {flag!r}.")
        if sizes.setdefault(name, int(size)) != int(size):
            raise ConfigError(f"--dimension gives {name} two sizes. Keep one.")
    return sizes or None


Dimension = Annotated[
    list[str] | None,
    _option(WHAT, "NAME=SIZE for a dynamic dimension of an ONNX SOURCE; repeat for several."),
]
Task = Annotated[
    str | None, _option(WHAT, "auto for what a SOURCE's config names, or features for no head.")
]
Architecture = Annotated[
    str | None, _option(WHAT, "What a SOURCE with no config.json is, such as resnet50.")
]
Objective = Annotated[str | None, _option(BUDGET, "throughput (the default), latency or energy.")]
MaxLatency = Annotated[float | None, _option(BUDGET, "The most p95 device time of one batch.")]
MaxMemory = Annotated[float | None, _option(BUDGET, "The most memory.")]
MaxError = Annotated[float | None, _option(BUDGET, "The most relative error of the whole model.")]


@app.command()
def tune(
    context: typer.Context,
    sources: Annotated[
        list[str] | None,
        Argument(metavar="SOURCE", help=f"{SOURCE_HELP} They replace the config's models."),
    ] = None,
    config: Annotated[Path | None, _option(WHAT, "A config file. Flags override it.")] = None,
    batches: Annotated[
        list[str] | None, _option(WHAT, "Batch sizes, as 1,8,32.", "--batch")
    ] = None,
    math: Annotated[list[str] | None, _option(WHAT, "Any of fp32,tf32,fp16,bf16.")] = None,
    backends: Annotated[
        list[str] | None,
        _option(
            WHAT, "Any of cpu,cuda,library, and of peers such as torch or onnxruntime.", "--backend"
        ),
    ] = None,
    plugins: Annotated[
        list[str] | None,
        _option(WHAT, "A plugin's .py file or module; repeat for several.", "--plugin"),
    ] = None,
    max_autotune: Annotated[
        bool | None, _option(WHAT, "Have torch-compile try max-autotune too.", "--max-autotune")
    ] = None,
    id: Annotated[
        list[str] | None, _option(WHAT, "Tune only these models. With one SOURCE, it names that.")
    ] = None,
    sequence_length: Annotated[int | None, _option(WHAT, "Tokens, for each SOURCE.")] = None,
    dimension: Dimension = None,
    task: Task = None,
    architecture: Architecture = None,
    models_dir: Annotated[
        str | None,
        _option(WHAT, "A folder with the two speaker models.", "--models-dir", "--models"),
    ] = None,
    segmentation_math: Annotated[
        list[str] | None, _option(WHAT, "With --models-dir it is fp32 by default.")
    ] = None,
    embedding_math: Annotated[
        list[str] | None, _option(WHAT, "With --models-dir it is tf32 by default.")
    ] = None,
    driver_only: Annotated[
        bool | None,
        _option(
            WHAT, "Leave out cuDNN and cuBLAS, or use them.", "--driver-only/--include-library"
        ),
    ] = None,
    device: Annotated[
        int | None, _option(WHAT, "The CUDA index of the GPU. By default, each kind of card.")
    ] = None,
    tier: Annotated[
        str | None, _option(WHAT, "Force a kernel tier: sm75, sm80, sm90 or sm120.")
    ] = None,
    prompt_tokens: Annotated[
        list[str] | None,
        _option(LANGUAGE, "Tokens of each prompt, as 128,512; 0 for none.", "-p", "--n-prompt"),
    ] = None,
    generated_tokens: Annotated[
        list[str] | None,
        _option(LANGUAGE, "Tokens of each generation, likewise.", "-n", "--n-gen"),
    ] = None,
    repetitions: Annotated[
        int | None, _option(LANGUAGE, "How often to time each workload.", "-r", "--repetitions")
    ] = None,
    gguf: Annotated[
        list[str] | None, _option(LANGUAGE, "The SOURCE as a GGUF file, for llama-cpp to time.")
    ] = None,
    llama_bench: Annotated[str | None, _option(LANGUAGE, LLAMA_BENCH_HELP)] = None,
    objective: Objective = None,
    max_latency_ms: MaxLatency = None,
    max_memory_mib: MaxMemory = None,
    max_error: MaxError = None,
    samples: Annotated[
        str | None,
        _option(BUDGET, "Inputs for each SOURCE to judge errors on: .npy or .safetensors."),
    ] = None,
    results: Annotated[
        str | None, _option(WHERE, "The results folder; ./results by default.")
    ] = None,
    output: Annotated[
        str | None, _option(WHERE, "Also write the plan to this file, or several to this folder.")
    ] = None,
    label: Annotated[str | None, _option(WHERE, "Added to the host's name.")] = None,
    dry_run: Annotated[
        bool | None, _option(WHERE, "Measure and print, but keep no results.", "--dry-run")
    ] = None,
    remeasure: Annotated[
        bool | None, _option(GUARDS, "Measure even what is up to date.", "--remeasure")
    ] = None,
    fit_host: Annotated[
        bool | None, _option(GUARDS, "Skip jobs that will not fit in memory.", "--fit-host")
    ] = None,
    skip_missing: Annotated[
        bool | None, _option(GUARDS, "Skip models whose weights are absent.", "--skip-missing")
    ] = None,
    max_load: Annotated[
        float | None,
        _option(GUARDS, "The share of cores that others may use; 0 turns the guard off."),
    ] = None,
    max_wait: Annotated[float | None, _option(GUARDS, "Seconds to wait for a quiet host.")] = None,
    cache: Annotated[
        str | None, _option(GUARDS, "hot, or cold to empty the L2 cache before each launch.")
    ] = None,
    candidates: Annotated[
        int | None, _option(GUARDS, "How many to measure for each backend and boundary.")
    ] = None,
    time_budget: Annotated[
        float | None, _option(GUARDS, "Seconds that the run may spend searching.")
    ] = None,
    energy_seconds: Annotated[
        float | None, _option(GUARDS, "How long to run each plan for its energy; 0 for not at all.")
    ] = None,
    ceilings: Annotated[
        bool | None,
        _option(GUARDS, "Measure the host's ceilings, or not.", "--ceilings/--no-ceilings"),
    ] = None,
    timeout: Annotated[
        float | None, _option(GUARDS, "Seconds after which a candidate counts as hung.")
    ] = None,
    threads: Annotated[
        int | None, _option(GUARDS, "For the cpu backend and for compiling.")
    ] = None,
    cores: Annotated[int | None, Option(min=1, help="Jobs that Snakemake may run at once.")] = None,
    profile: Annotated[
        str | None,
        Option(help="slurm, cluster-generic, workstation, or a Snakemake profile of your own."),
    ] = None,
) -> None:
    """Measure what is due, and write the plans and the report."""
    from tunebench.cli.tune import config_from_flags
    from tunebench.pipeline.launch.launcher import run_workflow

    of_sources = {
        "sequence_length": sequence_length,
        "dimensions": _dimensions(dimension),
        "task": task,
        "architecture": architecture,
        "samples": samples,
        "gguf": gguf or None,
    }
    # The other parameters are named as their config keys are.
    own = ("sources", "config", "dimension", "cores", "profile", *of_sources)
    flags = {key: value for key, value in context.params.items() if key not in own}
    run_workflow(config_from_flags(config, sources or [], of_sources, flags), profile, cores)


@app.command()
def report(
    results: Annotated[Path, Option(help="The results folder.")] = Path("results"),
    everything: Annotated[bool, Option("--all", help="Print every candidate and column.")] = False,
    exports: Annotated[
        list[Path] | None, Option("--export", help="Also write every row to this .csv or .json.")
    ] = None,
) -> None:
    """Write the plans and reports again from the shards, and print them."""
    from tunebench.cli.report import write_reports

    write_reports(results, everything, exports or [])


@app.command()
def merge(
    folders: Annotated[list[Path], Argument(metavar="DIR", help="Results from other machines.")],
    results: Annotated[Path, Option(help="The results folder to add them to.")] = Path("results"),
) -> None:
    """Bring in other machines' results. If any shard is refused, nothing is added."""
    from tunebench.cli.merge import merge_and_publish

    merge_and_publish(folders, results)


@app.command()
def recommend(
    context: typer.Context,
    results: Annotated[Path, Option(help="The results folder.")] = Path("results"),
    id: Annotated[list[str] | None, Option(help="Only the models with these ids.")] = None,
    objective: Objective = None,
    max_latency_ms: MaxLatency = None,
    max_memory_mib: MaxMemory = None,
    max_error: MaxError = None,
) -> None:
    """Say what to deploy for each model and host. With no limits here, those of the tune hold."""
    from tunebench.cli.recommend import print_recommendations

    limits = {k: v for k, v in context.params.items() if k not in ("results", "id")}
    print_recommendations(results, [name for ids in id or () for name in ids.split(",")], limits)


@app.command()
def compare(
    before: Annotated[str, Argument(metavar="A", help="A results folder, or FOLDER@RUN_ID.")],
    after: Annotated[str, Argument(metavar="B", help="Another, to be judged against A.")],
    everything: Annotated[bool, Option("--all", help="Print the unchanged rows too.")] = False,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Pass even if B lacks work that A has.")
    ] = False,
) -> None:
    """Say what became faster or slower, and what changed around it. Exits with 1 if worse."""
    from tunebench.cli.compare import print_comparison

    raise typer.Exit(print_comparison(before, after, everything, allow_missing))


@app.command()
def inspect(
    source: Annotated[str, Argument(help=SOURCE_HELP)],
    batch: Annotated[int, Option(min=1, help="The batch size.")] = 1,
    math: Annotated[str, Option(help="fp32, tf32, fp16 or bf16.")] = "fp32",
    sequence_length: Annotated[int | None, Option(min=1, help="Tokens of a text encoder.")] = None,
    dimension: Dimension = None,
    task: Task = None,
    architecture: Architecture = None,
    prompt_tokens: Annotated[
        int | None, Option("-p", "--n-prompt", min=1, help="Tokens of a decoder's prompt.")
    ] = None,
    generated_tokens: Annotated[
        int | None, Option("-n", "--n-gen", min=1, help="Show one step of generating this many.")
    ] = None,
) -> None:
    """List a model's boundaries with their shapes (channels last), FLOPs and bytes."""
    from tunebench.cli.inspect import boundary_table
    from tunebench.frontends import open_network
    from tunebench.frontends.network import Workload, dimensions_from
    from tunebench.ir.precision import parse_math
    from tunebench.report.terminal import open_console, print_table

    network = open_network(source, task=cast(Any, task or "auto"), architecture=architecture)
    sizes = dimensions_from(_dimensions(dimension))
    workload = network.complete(
        Workload(sequence_length, None, prompt_tokens, generated_tokens, sizes)
    )
    graph = network.unchecked_graph(workload)
    table = boundary_table(graph, batch, parse_math(math))
    seeded = ", seeded weights" * network.checkpoint.seeded
    case = ", ".join(filter(None, (workload.label, f"batch {batch}", math)))
    print_table(open_console(), table, f"{source} ({network.architecture.name}{seeded}), {case}")


@app.command()
def doctor(
    llama_bench: Annotated[str | None, Option(help=LLAMA_BENCH_HELP)] = None,
) -> None:
    """Say which driver, devices, libraries and backends are usable, and how to mend the others."""
    from tunebench.cli.doctor import findings
    from tunebench.report.tables import Table
    from tunebench.report.terminal import open_console, print_table

    found = list(findings(llama_bench))
    print_table(
        open_console(),
        Table(("part", "state", "detail"), [(f.subject, f.state, f.detail) for f in found]),
    )
    raise typer.Exit(int(any(finding.state == "broken" for finding in found)))


def main() -> None:
    try:
        app(prog_name="tunebench")
    except TunebenchError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
