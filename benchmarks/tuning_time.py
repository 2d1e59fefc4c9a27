"""How long tuning takes from empty caches. The weights are downloaded beforehand.

    python benchmarks/tuning_time.py resnet           # against torch.compile's max-autotune
    python benchmarks/tuning_time.py suite RESULTS    # the default suite, into a new folder
    python benchmarks/tuning_time.py zoo NAME...      # each of these zoo models, at two batch sizes

Needs a GPU, and for all but the suite what zoo.py does. Exits with 1 on a miss.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tunebench.config.reader import settings_from
from tunebench.frontends import open_network

SHARE_OF_MAX_AUTOTUNE, SUITE_S, ZOO_MODEL_S = 0.25, 300, 60
CACHES = "TUNEBENCH_CACHE", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"

# Its clock starts once PyTorch is imported and the model is on the GPU. Ours starts at the shell.
MAX_AUTOTUNE = """
import timm, torch, torch._inductor.config
torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
form = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval().to(**form)
images = torch.randn(32, 3, 224, 224).to(**form)
with torch.no_grad():
    print("started", flush=True)
    torch.compile(model, mode="max-autotune")(images)
    print("finished", flush=True)
"""


@contextmanager
def from_nothing(*arguments, **options):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        empty = os.environ | {name: str(Path(folder, name)) for name in CACHES}
        with subprocess.Popen([sys.executable, *arguments], env=empty, **options) as process:
            yield process


def tuning_s(results, *flags):
    start, command = time.perf_counter(), ("-m", "tunebench", "tune", "--results", results, *flags)
    with from_nothing(*command, stdout=sys.stderr) as tuning:
        if tuning.wait():
            sys.exit("The tune failed.")
    return time.perf_counter() - start


def resnet():
    """Max-autotune is stopped once it has taken so long that the target is met."""
    with tempfile.TemporaryDirectory() as results:
        ours = tuning_s(results, "--id", "resnet18", "--batch", "32", "--math", "fp16")
    print(f"tunebench took {ours:.1f} s.", flush=True)
    with from_nothing("-c", MAX_AUTOTUNE, stdout=subprocess.PIPE) as compiling:
        compiling.stdout.readline()
        start = time.perf_counter()
        with suppress(subprocess.TimeoutExpired):
            compiling.wait(ours / SHARE_OF_MAX_AUTOTUNE)
        theirs = time.perf_counter() - start
        compiling.kill()
        finished = bool(compiling.stdout.readline())
    met = not finished and theirs >= ours / SHARE_OF_MAX_AUTOTUNE
    print(f"Max-autotune {'was still compiling' if met else 'ended'} after {theirs:.1f} s.")
    return met


def suite(results):
    if Path(results).exists():
        sys.exit(f"{results} exists, so not every job would be due. Name a new folder.")
    seconds = tuning_s(results)
    print(f"The default suite took {seconds:.0f} s on {os.cpu_count()} cores.")
    return seconds < SUITE_S


def zoo(*names):
    from harness.models import ZOO, save, source_of  # It needs PyTorch.

    folder, seconds = Path(".tunebench/zoo"), []
    for name in names:
        save(folder, name)
        sizes = [f"--sequence-length={length}" for length in ZOO[name].size_keys.values()]
        with tempfile.TemporaryDirectory() as results:
            flags = source_of(folder, name), *sizes, "--batch", "1,32", "--math", "fp16"
            seconds.append(tuning_s(results, *flags, "--backend", "cuda,library"))
        print(f"{name} took {seconds[-1]:.1f} s on {os.cpu_count()} cores.", flush=True)
    return max(seconds) <= ZOO_MODEL_S


if __name__ == "__main__":
    modes = {"resnet": resnet, "suite": suite, "zoo": zoo}
    if not sys.argv[1:] or (mode := sys.argv[1]) not in modes:
        sys.exit(__doc__)
    for model in settings_from({}).models:
        if mode == "suite" or (mode, model.id) == ("resnet", "resnet18"):
            open_network(model.source)
    sys.exit(not modes[mode](*sys.argv[2:]))
