"""llama.cpp as a peer: the user's own `llama-bench`, which times itself on a GGUF file."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import msgspec

from tunebench.config.settings import Settings
from tunebench.devices.base import DeviceKind
from tunebench.devices.cards import Card
from tunebench.devices.tiers import Target
from tunebench.engines.base import NotInstalledError, ReportedTiming, SelfTimedEngine
from tunebench.errors import ConfigError, ExecutionError, LibraryMissingError
from tunebench.files import digest
from tunebench.frontends.gguf_file import GgufFile
from tunebench.frontends.network import Workload

PROGRAM = "llama-bench"
INSTALL = (
    "Install llama.cpp (conda-forge and Homebrew have it), and put llama-bench on the PATH or "
    "name it with --llama-bench."
)
VARIANTS = {"plain_attention": ("-fa", "0"), "flash_attention": ("-fa", "1")}
"""Which is faster varies with the device and the workload."""
USUAL_REPETITIONS = 6
"""The fewest that give the median a 95% interval."""
LISTING_S = 60
ON_THE_CPU = {"", "CPU", "BLAS", "RPC", "ZenDNN"}
"""The backends of a build that do not stand for a GPU."""
THREAD_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"
"""Snakemake sets them to 1, which would hold back a build that uses BLAS."""
LIBRARIES = "libggml*", "libllama*"
ALL_LAYERS = 999
PR_SET_PDEATHSIG, CANNOT_LINK = 1, 127


@dataclass(frozen=True)
class Result:
    """What is kept of one test in llama-bench's JSON."""

    build_commit: str
    build_number: int
    backends: str
    cpu_info: str
    gpu_info: str
    n_gpu_layers: int
    n_prompt: int
    n_gen: int
    samples_ns: list[int]
    devices: str = "auto"
    n_depth: int = 0

    @property
    def device(self) -> str:
        """A CPU build reports 99 GPU layers too, so that alone says nothing."""
        gpus = [name.lower() for name in self.backends.split(",") if name not in ON_THE_CPU]
        if not (gpus and self.gpu_info) or self.devices == "none":
            return "cpu"
        if not self.n_gpu_layers:
            return f"cpu and {gpus[0]}"  # Long prompts are still handed to the GPU.
        return gpus[0] if self.devices == "auto" else self.devices.rstrip("0123456789").lower()

    @property
    def timing(self) -> ReportedTiming:
        name = self.cpu_info if self.device == "cpu" else self.gpu_info
        build = f"b{self.build_number} {self.build_commit} ({self.backends})"
        return ReportedTiming([ns / 1e6 for ns in self.samples_ns], self.device, name, build)


def _dying_with_us() -> Callable[[], object] | None:
    """Otherwise a killed job would leave it running on a device that seems to be free."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGKILL)


def _visible_as(card: Card) -> str:
    """Its ordinal counts among the cards that this process may see."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[card.ordinal] if visible else str(card.ordinal)


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    lines = [line.strip() for line in done.stderr.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"error|failed|out of memory", line, re.I)]
    code = done.returncode
    how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
    return ": ".join([f"{PROGRAM} ended with {how}", *(errors[:1] or lines[-1:])])


@dataclass(frozen=True)
class LlamaBench:
    path: Path
    listing: str
    """What it says to `--list-devices`."""

    @property
    def sees_cuda(self) -> bool:
        return bool(re.search(r"^\s*CUDA\d+:|found \d+ CUDA devices", self.listing, re.MULTILINE))

    @property
    def identity(self) -> str:
        """A hash of the program and its libraries' sizes. It prints its build only after a run."""
        real = self.path.resolve()
        folders = real.parent, real.parent.parent / "lib"
        found = (path for each in folders for name in LIBRARIES for path in each.glob(name))
        sizes = sorted(f"{path.name} {path.stat().st_size}" for path in found if path.is_file())
        return digest([real.read_bytes(), *map(str.encode, sizes)])

    def run(
        self, file: Path, workload: Workload, card: Card | None, threads: int, flags: Sequence[str]
    ) -> ReportedTiming:
        tokens = workload.prompt_tokens or 0, workload.generated_tokens or 0
        # It would split a path at its commas, so the folders stay out of it.
        command = [self.path, "-m", file.name, "-p", tokens[0], "-n", tokens[1], "-t", threads]
        command += ["-ngl", ALL_LAYERS if card else 0, "-o", "json", *flags]
        if workload.depth:  # An old build lacks the flag.
            command += ["-d", workload.depth]
        if "Available devices" in self.listing:
            command += ["-dev", "CUDA0" if card else "none"]
        variables = dict.fromkeys(THREAD_VARIABLES, str(threads))
        variables["CUDA_VISIBLE_DEVICES"] = _visible_as(card) if card else ""
        done = _call(command, variables, file.parent)
        if done.returncode > 0 and re.search("failed to (load|create)", done.stderr):
            again = _call([*command, "-v"], variables, file.parent)  # Only so does it say why.
            done = again if again.returncode else done
        if done.returncode:
            raise ExecutionError(_complaint(done))
        try:
            results = msgspec.json.decode(done.stdout[done.stdout.find("[") :], type=list[Result])
        except msgspec.MsgspecError as error:
            raise ExecutionError(
                f"Cannot read what {PROGRAM} printed ({error}). Update llama.cpp."
            ) from error
        for result in results:
            as_asked = (result.n_prompt, result.n_gen, result.n_depth) == (*tokens, workload.depth)
            if as_asked and min(result.samples_ns, default=0) > 0:
                return result.timing
        raise ExecutionError(f"{PROGRAM} gave no timing of {workload.label}. Update llama.cpp.")


def _call(
    command: Sequence[object],
    variables: Mapping[str, str],
    folder: Path | None = None,
    timeout_s: float | None = None,
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=folder,
            env={**os.environ, **variables},
            timeout=timeout_s,
            preexec_fn=_dying_with_us(),
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LibraryMissingError(f"{command[0]} does not run ({error}). {INSTALL}") from error


@cache
def _examined(path: Path) -> LlamaBench:
    done = _call([path, "--list-devices"], {}, timeout_s=LISTING_S)
    if done.returncode < 0 or done.returncode == CANNOT_LINK:  # An old build just lacks the flag.
        raise LibraryMissingError(f"{_complaint(done)}. {INSTALL}")
    return LlamaBench(path, done.stdout + done.stderr)


def find_llama_bench(named: str | None) -> LlamaBench:
    """`named` is the program, or its folder."""
    place = Path(named, PROGRAM) if named and Path(named).is_dir() else named or PROGRAM
    if found := shutil.which(place):
        return _examined(Path(found).absolute())
    if named:
        raise LibraryMissingError(f"llama-cpp cannot run: {place} is not a program. {INSTALL}")
    raise NotInstalledError(f"llama-cpp cannot run: {PROGRAM} is not on the PATH. {INSTALL}")


class LlamaCpp(SelfTimedEngine):
    name, method, cache_element = "llama-cpp", PROGRAM, "float16"
    caveat = (
        "llama-cpp is timed by llama-bench's own clock, keeps its cache in fp16 whatever the "
        "weights are, and has its output unchecked, so it is never the recommendation."
    )

    def variants(
        self, file: Path, workload: Workload, card: Card | None
    ) -> dict[str, Callable[[], ReportedTiming]]:
        program, settings = find_llama_bench(self.settings.llama_bench), self.settings
        count = "-r", str(settings.repetitions or USUAL_REPETITIONS)
        run = partial(program.run, file, workload, card, settings.threads)
        return {name: partial(run, (*flags, *count)) for name, flags in VARIANTS.items()}

    @classmethod
    def precision_of(cls, file: GgufFile, target: Target | None) -> str:
        """llama.cpp lets cuBLAS use TF32 on F32 weights, and a label must not promise more."""
        if "," in file.path.name:
            raise ConfigError(
                f"{PROGRAM} cannot open {file.path}, whose name has a comma. Rename it."
            )
        rounded = file.precision == "fp32" and "tf32" not in cls.missing_math(target)
        return "tf32" if rounded else file.precision

    @classmethod
    def devices(cls, settings: Settings) -> tuple[DeviceKind, ...]:
        on_gpu = find_llama_bench(settings.llama_bench).sees_cuda and cls.wants_a_gpu(settings)
        return ("cuda", "cpu") if on_gpu else ("cpu",)

    @classmethod
    def conditions(cls, settings: Settings) -> dict[str, str]:
        return {"llama_bench": find_llama_bench(settings.llama_bench).identity}

    @classmethod
    def self_test(cls, settings: Settings, has_a_gpu: bool) -> str:
        found = find_llama_bench(settings.llama_bench)
        return f"{found.path} runs on the CPU" + (" and CUDA" if found.sees_cuda else " alone")
