"""The command line. Each command imports what it needs, so that `--help` is quick."""

import re
import signal
import sys
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tunebench import __version__
from tunebench.config import settings
from tunebench.errors import ConfigError, TunebenchError
from tunebench.files import expand_user
from tunebench.ir.precision import MATHS, parse_math

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

FLAGS = {
    name: option
    for name, option in (*settings.OPTIONS.items(), *settings.MODEL_OPTIONS.items())
    if option.panel
}
METAVARS = {int: "N", float: "NUMBER", settings.MODEL_OPTIONS["dimensions"].kind: "NAME=SIZE"}
SOURCE_HELP = settings.MODEL_OPTIONS["source"].description
Results = Annotated[Path, Option(help="The results folder.")]
RESULTS = Path(settings.OPTIONS["results"].default)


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


def _help(option: settings.Option) -> str:
    text = option.description
    if option.choices:
        text += f" Choices: {', '.join(option.choices)}."
    if option.default not in (None, (), "auto") and option.kind is not bool:
        defaults = option.default if option.is_list else [option.default]
        text += f" Default: {','.join(map(str, defaults))}."
    return text


def _parameter(name: str) -> Parameter:
    """A config key as a flag. Its value stays text, for the config's reader to check."""
    option = FLAGS[name]
    metavar = METAVARS.get(option.base_type, "PATH" if option.path else "TEXT")
    flag = Option(
        *option.flags.split(),
        help=_help(option),
        metavar=None if option.kind is bool else metavar + "..." * option.is_list,
        rich_help_panel=option.panel,
        show_default=False,
    )
    kind = bool if option.kind is bool else list[str] if option.is_list else str
    annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _with_flags(*names: str) -> Callable[[Any], Any]:
    """Gives a command a flag for each of these config keys, which it takes as `**flags`."""

    def add(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        command.__signature__ = Signature([*own, *map(_parameter, names)])
        return command

    return add


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in flags.items() if value not in (None, [])}
    sizes: dict[str, list[int]] = {}
    for flag in given.get("dimensions", ()):
        name, _, listed = (part.strip() for part in flag.rpartition("="))
        if not (name and re.fullmatch(r"\d+(, *(0|[1-9]\d*))*", listed)):
            raise ConfigError(f"--dimension takes NAME=SIZE, such as height=256, not {flag!r}.")
        asked = list(map(int, listed.split(",")))
        if sizes.setdefault(name, asked) != asked:
            raise ConfigError(
                f"--dimension gives {name} two sizes. Keep one, or list them as {name}=A,B."
            )
    return given | {"dimensions": sizes} if sizes else given


@app.command()
@_with_flags(*FLAGS)
def tune(
    sources: Annotated[
        list[str] | None,
        Argument(metavar="SOURCE", help=f"{SOURCE_HELP} They replace the config's models."),
    ] = None,
    config: Annotated[Path | None, Option(help="A config file. Flags override it.")] = None,
    cores: Annotated[int | None, Option(min=1, help="Jobs that Snakemake may run at once.")] = None,
    profile: Annotated[
        str | None,
        Option(help="slurm, cluster-generic, workstation, or a Snakemake profile of your own."),
    ] = None,
    **flags: Any,
) -> None:
    """Measure what is missing or out of date, and write the plans and the report."""
    from tunebench.config.flags import config_from_flags
    from tunebench.pipeline.launch.launcher import run_workflow

    # A script's background job ignores SIGINT. Snakemake would inherit that, and cancel nothing.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    run_workflow(config_from_flags(config, sources or [], _given(flags)), profile, cores)


@app.command()
def report(
    results: Results = RESULTS,
    everything: Annotated[bool, Option("--all", help="Print every table and candidate.")] = False,
    exports: Annotated[
        list[Path] | None, Option("--export", help="Also write every row to this .csv or .json.")
    ] = None,
) -> None:
    """Write the plans and reports again from the shards, and print what to deploy."""
    from tunebench.cli.report import write_reports

    write_reports(results, everything, exports or [])


@app.command()
def merge(
    folders: Annotated[list[Path], Argument(metavar="DIR", help="Results from other machines.")],
    results: Annotated[Path, Option(help="The results folder to add them to.")] = RESULTS,
) -> None:
    """Bring in other machines' results. If any shard is refused, nothing is added."""
    from tunebench.cli.merge import merge_and_publish

    merge_and_publish(folders, results)


@app.command()
@_with_flags(*settings.options_of(settings.Budget))
def recommend(
    results: Results = RESULTS,
    id: Annotated[list[str] | None, Option(help="Only the models with these ids.")] = None,
    **flags: Any,
) -> None:
    """Say what to deploy for each model and host. With no limits here, those of the tune hold."""
    from tunebench.cli.recommend import print_recommendations

    ids = [name for each in id or () for name in each.split(",")]
    print_recommendations(results, ids, _given(flags))


@app.command()
@_with_flags("sequence_length", "image_size", "dimensions", "task", "architecture")
def pack(
    source: Annotated[str, Argument(help=SOURCE_HELP)],
    output: Annotated[Path, Option(help="The file to write. Its suffix is .tunebench.")],
    results: Annotated[Path, Option(help="The results folder, or a plan file.")] = RESULTS,
    host: Annotated[list[str] | None, Option(help="Only the plans of these hosts.")] = None,
    id: Annotated[str | None, Option(help="Chooses among several plans for the model.")] = None,
    math: Annotated[
        str | None, Option(help="Only this precision, with the weights in its type.")
    ] = None,
    driver_only: Annotated[
        bool, Option("--driver-only", help="Run without cuDNN and cuBLAS.")
    ] = False,
    strict: Annotated[bool, Option("--strict", help="Refuse a plan that is out of date.")] = False,
    **flags: Any,
) -> None:
    """Write one file to deploy: the graph, the weights, the plans and the compiled kernels."""
    from tunebench.cli.pack import pack_and_print, with_model_flags
    from tunebench.deploy import PackRequest

    hosts = [name for each in host or () for name in each.split(",")]
    math = math if math in (None, "mixed") else parse_math(math or "")
    request = PackRequest(source, expand_user(results), hosts, id, math, driver_only, strict)
    pack_and_print(with_model_flags(request, _given(flags)), expand_user(output))


@app.command()
def compare(
    before: Annotated[str, Argument(metavar="A", help="A results folder, or FOLDER@RUN_ID.")],
    after: Annotated[str, Argument(metavar="B", help="Another, to be judged against A.")],
    everything: Annotated[bool, Option("--all", help="Print the unchanged rows too.")] = False,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Pass even if B lacks work that A has.")
    ] = False,
    threshold: Annotated[
        float | None, Option(metavar="PERCENT", help="The least slowdown that fails.")
    ] = None,
    strict: Annotated[
        bool, Option("--strict", help="Fail where it cannot tell whether a model is slower.")
    ] = False,
    json: Annotated[bool, Option("--json", help="Print every verdict, for a program.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print it for a pull request.")] = False,
) -> None:
    """Say what became faster or slower, and what changed around it. Exits with 1 if worse."""
    from tunebench.cli.compare import Form, print_comparison
    from tunebench.store.gate import Gate

    if json and markdown:
        raise ConfigError("--json and --markdown both print the comparison. Pass one.")
    form: Form = "json" if json else "markdown" if markdown else "terminal"
    gate = Gate(threshold, strict, allow_missing)
    raise typer.Exit(print_comparison(before, after, gate, everything, form))


@app.command()
@_with_flags("sequence_length", "image_size", "dimensions", "task", "architecture")
def inspect(
    source: Annotated[str, Argument(help=SOURCE_HELP)],
    batch: Annotated[int, Option(min=1, help="The batch size.")] = 1,
    math: Annotated[str, Option(help=f"From {', '.join(MATHS)}.")] = MATHS[0],
    prompt_tokens: Annotated[
        int | None, Option("-p", "--n-prompt", min=1, help="Tokens of a decoder's prompt.")
    ] = None,
    generated_tokens: Annotated[
        int | None, Option("-n", "--n-gen", min=1, help="Show one step of generating this many.")
    ] = None,
    **flags: Any,
) -> None:
    """List a model's boundaries with their shapes (channels last), FLOPs and bytes."""
    from tunebench.cli.inspect import print_boundaries

    tokens = prompt_tokens, generated_tokens
    print_boundaries(source, _given(flags), tokens, batch, parse_math(math))


@app.command()
@_with_flags("llama_bench")
def doctor(**flags: Any) -> None:
    """Say which driver, devices, libraries and backends are usable, and how to mend the others."""
    from tunebench.cli.doctor import findings
    from tunebench.report.tables import Table
    from tunebench.report.terminal import open_console, print_table

    found = list(findings(**flags))
    print_table(open_console(), Table(("part", "state", "detail"), found))
    raise typer.Exit(int(any(finding.state == "broken" for finding in found)))


def main() -> None:
    try:
        app(prog_name="tunebench")
    except TunebenchError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
