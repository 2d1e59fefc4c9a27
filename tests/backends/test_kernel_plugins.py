"""The example kernel: compiled by NVRTC, run on the emulator, scheduled for a pretend GPU."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.boundaries import assert_all_right, faults, product, word_embedding
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.doubles.machine import FakeMachine
from support.doubles.records import shard, timed, whole
from support.plugged import KERNEL, edit, kernel_example
from support.tiny import images, plan_run, tiny_config

import tunebench
from tunebench.backends import backend_class
from tunebench.backends.base import Site, Storage
from tunebench.config.reader import settings_from
from tunebench.devices.compiler import compile_kernel
from tunebench.devices.cpu import Cpu
from tunebench.devices.sensors import Sensors
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.errors import ConfigError, PlanError, PluginError
from tunebench.files import digest, write_json
from tunebench.ir import ops
from tunebench.measure.supervisor import Progress, SupervisorLink
from tunebench.pipeline.jobs import context as job_context
from tunebench.pipeline.jobs.preparation import JobSpec, Preparation
from tunebench.pipeline.scheduling.due import evidence_for, full_fingerprint
from tunebench.pipeline.scheduling.model_jobs import model_jobs
from tunebench.pipeline.steps.confirm import confirm
from tunebench.pipeline.steps.measure import measure_kernels
from tunebench.plan.file import FORMAT_VERSION, Plan
from tunebench.runtime import load_options
from tunebench.store.rows import Job
from tunebench.tuning.confirmation import Finalist, Shortlist, entry_of
from tunebench.tuning.selection import Result, default_of, pick

LINEAR = product(ops.Linear(5, "relu"), (3, 140), residual=True)
EAGER_EMBEDDING = """
from tunebench.plugins import Geometry, KernelPlugin, ops

class Eager(KernelPlugin):
    name, source, op, overlaps = "warp_linear", "warp_linear.cu", ops.TokenEmbedding, True
    options = "positioned", "step"
    geometry = lambda *_: Geometry((1,), 32)
    arguments = lambda *_: [0]
"""


@pytest.fixture
def plugin(tmp_path):
    return kernel_example(tmp_path)


@pytest.fixture
def schedule(tmp_path, plugin, monkeypatch):
    """For a pretend GPU, whose jobs run on the emulator."""
    FakeMachine().install(monkeypatch)
    monkeypatch.setattr("tunebench.backends.plugins.nvrtc_version", lambda: "13.0")
    for module in (job_context, load_options):
        monkeypatch.setattr(
            module, "open_device", lambda card, *_, **__: EmulatedGpu() if card else Cpu()
        )
    monkeypatch.setattr(job_context, "Sensors", lambda _: Sensors(None))
    for step in ("_load_libraries", "_list_candidates"):
        monkeypatch.setattr(Preparation, step, lambda _: None)

    def planned(**changed):
        settings = {"backends": ["cuda"], "batches": [1], "math": ["fp32"], "candidates": 1}
        config = tiny_config(tmp_path, plugins=[str(plugin)], energy_seconds=0, **settings)
        config["models"][0]["image_size"] = 8
        return plan_run(config | changed, None)

    return planned


def rows_of(run, backend, work):
    job = Job(run.local_hosts[0].host.name, "tiny", backend, 1, "fp32")
    link = SupervisorLink(
        Progress(), send=lambda _: None, receive=lambda: run.local_hosts[0].cards[0]
    )
    job_context.in_job_context(work, JobSpec(run, job, run.model("tiny")), link)
    return link.progress.rows


def requests_of(run):
    found = model_jobs(run.model("tiny"), run)
    return {request.job.backend: request for request in found.requests}


@pytest.mark.parametrize(("tier", "math"), [(75, "fp16"), (90, "fp32"), (120, "bf16")])
def test_the_example_compiles(plugin, tier, math):
    pytest.importorskip("cuda.bindings.nvrtc")
    target = Target(tier, tier, 8, SHARED_BYTES[tier])
    *_, kernel = backend_class(KERNEL, [str(plugin)]).kernels(LINEAR.problem(1, math), target, 1)
    assert b"warp_linear" in compile_kernel(kernel, target)


@needs_the_emulator
@pytest.mark.slow
def test_each_point_of_the_example_matches_the_reference(plugin):
    found = faults(backend_class(KERNEL, [str(plugin)])(EmulatedGpu()), LINEAR, 2, "fp16")
    assert_all_right(found)
    assert list(found) == [f"warp_linear_warps{w}_vector{v}" for w in (2, 8) for v in (1, 4)]


def test_a_plugin_waits_for_its_predecessor_unless_it_says_that_it_overlaps(plugin):
    gpu, problem, launched = EmulatedGpu(), LINEAR.problem(1, "fp32"), []
    gpu.launcher = lambda kernel, geometry, *_: launched.append(geometry.overlap)
    *inputs, output = (gpu.allocate(x.nbytes) for x in (*problem.inputs, problem.output))
    for _ in range(2):
        first, *_ = backend_class(KERNEL, [str(plugin)])(gpu).candidates(problem)
        first.bind(Site("x", problem, tuple(inputs), output, LINEAR.weights, Storage(gpu)))
        edit(plugin, "    op = ", "    overlaps = True\n    op = ")
    assert launched == [False, True]


def test_a_plugin_that_starts_a_step_waits_for_the_last_one_whatever_it_says(plugin):
    gpu, step, launched = EmulatedGpu(), word_embedding(step=True), []
    gpu.launcher = lambda kernel, geometry, *_: launched.append(geometry.overlap)
    problem = step.problem(1, "fp32")
    *inputs, output = (gpu.allocate(x.nbytes) for x in (*problem.inputs, problem.output))
    plugin.with_suffix(".cu").write_text('extern "C" __global__ void warp_linear(int) {}')
    plugin.write_text(EAGER_EMBEDDING)
    (only,) = backend_class(KERNEL, [str(plugin)])(gpu).candidates(problem)
    only.bind(Site("x", problem, tuple(inputs), output, step.weights, Storage(gpu)))
    assert launched == [False]


def test_a_plugin_is_picked_when_it_is_faster_and_is_never_the_default():
    def results(ms):
        return Result.of([timed(backend=KERNEL, ms=ms), timed(backend="cuda", ms=1.0, rank=3)])

    assert default_of(results(0.5)).backend == "cuda"
    assert [pick(results(ms)).result.backend for ms in (0.5, 1.0)] == [KERNEL, "cuda"]


def store_everything(run):
    for backend, request in requests_of(run).items():
        row = timed(backend=backend, backend_active="cuda")
        if backend == "plan":
            row = whole("default", 1.0, "plain", device_active="cuda")
        fingerprint = full_fingerprint(request, run)
        run.store.add(shard([row], request.job, fingerprint, device="cuda"))


@pytest.mark.parametrize("suffix", [".cu", ".py"])
def test_an_edit_remeasures_only_the_plugin(schedule, plugin, suffix):
    assert {job.backend for job in schedule().due} == {"cuda", KERNEL, "plan"}
    store_everything(schedule().run)
    assert not schedule().due

    comment, code = ("// A note.\n", "int n;\n") if suffix == ".cu" else ("# A note.\n", "N = 1\n")
    file = plugin.with_suffix(suffix)
    file.write_text(file.read_text() + comment)
    assert not schedule().due
    file.write_text(file.read_text() + code)
    again = schedule()
    assert {job.backend for job in again.due} == {KERNEL, "plan"}
    assert list(evidence_for(requests_of(again.run)["plan"], again.run)) == ["cuda"]


def test_a_plugin_that_leaves_or_takes_nothing_has_the_plan_confirmed_again(
    schedule, plugin, capsys
):
    store_everything(schedule().run)
    assert [job.backend for job in schedule(plugins=[]).due] == ["plan"]
    edit(plugin, "ops.Linear", "ops.LayerNorm")
    assert [job.backend for job in schedule().due] == ["plan"]
    assert f"{KERNEL} takes no boundary of tiny." in capsys.readouterr().out


@needs_the_emulator
def test_a_plan_that_picked_it_loads_until_it_is_gone_or_changed(schedule, plugin, tmp_path):
    edit(plugin, '(2, 8), "VECTOR": (1, 4)', '(2, 8), "VECTOR": (4,)')
    run, finalists = schedule().run, defaultdict(list)
    rows = [row for row in rows_of(run, KERNEL, measure_kernels) if row.status != "unsupported"]
    assert [(row.boundary, row.status, row.backend_active) for row in rows] == [
        ("fc", "ok", "cuda")
    ] * 2  # Both points, though `candidates` is 1.
    finalists["fc"].append(Finalist(KERNEL, rows[0].candidate, 0))
    rows = rows_of(run, "plan", partial(confirm, Shortlist(finalists, {}, {})))

    request, found = requests_of(run)["plan"], model_jobs(run.model("tiny"), run)
    entry = entry_of(shard(rows, request.job, request.fingerprint))
    write_json(
        tmp_path / "plan.json", Plan(FORMAT_VERSION, found.model, run.local_hosts[0].host, (entry,))
    )
    load = partial(tunebench.load, tmp_path / "tiny.safetensors", tmp_path / "plan.json")
    model, x = load(plugins=plugin, strict=True), images(1, 8)
    assert model.candidates(1)["fc"] == f"{KERNEL}:{finalists['fc'][0].candidate}"
    assert np.allclose(
        model(x), tunebench.load(found.resolved.source.path, backend="cpu")(x), atol=1e-4
    )
    assert str(tmp_path) not in (tmp_path / "plan.json").read_text()

    files = (path.read_bytes() for path in (plugin, plugin.with_suffix(".cu")))
    as_released = {f"{KERNEL}_kernels": digest(sorted(files))}
    old = replace(entry, fingerprint=entry.fingerprint | as_released)
    write_json(tmp_path / "old.json", replace(Plan.read(tmp_path / "plan.json"), entries=(old,)))
    released = tunebench.load(found.resolved.source.path, tmp_path / "old.json", plugins=plugin)
    assert released.candidates(1) == model.candidates(1)

    with pytest.raises(PlanError, match=r"plugin warp_linear, which is not here.*plugins="):
        load()
    edit(plugin.with_suffix(".cu"), "+ bias", "- bias")
    with pytest.raises(PlanError, match=f"{KERNEL}_kernels changed"):
        load(plugins=[plugin], strict=True)
    with pytest.warns(tunebench.PlanWarning) as caught:
        assert np.allclose(load(plugins=[plugin], driver_only=True)(x), model(x), atol=1e-4)
    assert f"{KERNEL}_kernels changed" in str(caught[0].message)


@needs_the_emulator
@pytest.mark.parametrize(
    ("suffix", "old", "new", "status", "reason"),
    [
        (".cu", "+ bias", "- bias", "wrong", "relative error"),
        (".py", 'weight("bias")', 'weight("b")', "crashed", "warp_linear.py:22: KeyError: 'b'"),
        (".py", 'site.weight("bias")', 'site.weights["bias"]', "crashed", "not ndarray"),
        (".py", ", op.channels,", ",", "crashed", "gives 8 arguments, and its kernel has 9"),
        (".py", "threads=32", "threads=3200", "crashed", "a launch that no GPU takes"),
        (".py", "threads=32", "shared_bytes=1 << 20, threads=32", "unsupported", "shared memory"),
    ],
)
def test_a_faulty_candidate_is_rejected_with_its_cause(
    schedule, plugin, suffix, old, new, status, reason
):
    edit(plugin, '(2, 8), "VECTOR": (1, 4)', '(2,), "VECTOR": (4,)')
    edit(plugin.with_suffix(suffix), old, new)
    (row,) = (
        row for row in rows_of(schedule().run, KERNEL, measure_kernels) if row.boundary == "fc"
    )
    assert (row.status, row.median_ms) == (status, None)
    assert reason in row.reason


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "class WarpLinear(",
            "class WarpLinear((",
            r"imported: SyntaxError.*warp_linear\.py, line",
        ),
        ("from tunebench", "import absent\nfrom tunebench", r"warp_linear\.py:3: ModuleNotFound"),
        ("from tunebench", "raise SystemExit(3)\nfrom tunebench", "SystemExit"),
        ("(KernelPlugin)", "", "defines no plugin"),
        ('name = "warp_linear"', "", "WarpLinear needs a `name`"),
        ('name = "warp_linear"', 'name = "../up"', "needs a `name`"),
        ('name = "warp_linear"', 'name = "library"', "which is taken"),
        ('source = "warp_linear.cu"', "", "names no .cu file"),
        ('"warp_linear.cu"', '"other.cu"', "cannot read other.cu"),
        ('"warp_linear.cu"', '"config.yaml"', 'extern "C" __global__ void config'),
        ("ops.Linear", '"Linear"', "needs `op`"),
        ("(2, 8)", "2", "distinct integers for WARPS"),
        ("(2, 8)", "range(1000)", "2000 points, over the limit"),
        ('"WARPS": ', '"IN": ', "'IN' cannot name a macro"),
        ("def geometry", "def grid", "warp_linear lacks geometry"),
        ("problem.x.shape[-1]", "problem.depth", r"in takes at warp_linear\.py:13: AttributeError"),
    ],
)
def test_a_broken_plugin_is_named_before_any_job(schedule, plugin, old, new, message):
    edit(plugin, old, new)
    with pytest.raises(PluginError, match=message):
        schedule()


def test_names_in_the_config_are_checked(schedule, plugin, tmp_path):
    with pytest.raises(PluginError, match=r"Cannot read the plugin .*absent\.py"):
        schedule(plugins="absent.py")
    with pytest.raises(PluginError, match="Two plugins are named warp_linear"):
        schedule(plugins=[str(plugin), str(kernel_example(tmp_path / "other"))])
    with pytest.raises(ConfigError, match="is a kernel plugin, which runs wherever cuda"):
        schedule(backends=["warp_linear"])
    with pytest.raises(ConfigError, match="Did you mean 'library'"):
        schedule(backends=["libary"])


def test_plugins_come_from_beside_the_config_and_from_entry_points(plugin, monkeypatch):
    assert settings_from({"plugins": "warp_linear.py"}, plugin.parent).plugins == (str(plugin),)

    record = plugin.with_name("warp_linear-1.0.dist-info")
    record.mkdir()
    (record / "METADATA").write_text("Name: warp-linear\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[tunebench.plugins]\nx = warp_linear:WarpLinear\n")
    monkeypatch.syspath_prepend(plugin.parent)
    both = settings_from({"plugins": [str(plugin)]}).plugins
    assert both == (str(plugin), "warp_linear:WarpLinear")
    assert backend_class(KERNEL, both[1:]).own_files() == [plugin, plugin.with_suffix(".cu")]
