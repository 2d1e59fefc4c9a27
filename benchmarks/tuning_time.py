"""How long tuning takes from empty caches. The weights are downloaded beforehand.

    python benchmarks/tuning_time.py resnet           # against torch.compile's max-autotune
    python benchmarks/tuning_time.py suite RESULTS    # the default suite, into a new folder

Needs a GPU, and for the first PyTorch and timm. Exits with 1 on a miss.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tunebench.config import settings_from
from tunebench.models import open_network

SHARE_OF_MAX_AUTOTUNE, SUITE_S = 0.25, 300
CACHES = "TUNEBENCH_CACHE", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"

# Its clock starts once PyTorch is imported and the model is on the GPU. Ours starts at the shell.
MAX_AUTOTUNE = """
import time, timm, torch, torch._inductor.config
torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
form = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval().to(**form)
images = torch.randn(32, 3, 224, 224).to(**form)
with torch.no_grad():
    start = time.perf_counter()
    torch.compile(model, mode="max-autotune")(images)
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
"""


def from_nothing(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        empty = os.environ | {name: str(Path(folder, name)) for name in CACHES}
        return subprocess.run([sys.executable, *arguments], env=empty, check=True, **options)


def tuning_s(results, *flags):
    start = time.perf_counter()
    from_nothing("-m", "tunebench", "tune", "--results", results, *flags, stdout=sys.stderr)
    return time.perf_counter() - start


def resnet():
    with tempfile.TemporaryDirectory() as results:
        ours = tuning_s(results, "--id", "resnet18", "--batch", "32", "--math", "fp16")
    theirs = float(from_nothing("-c", MAX_AUTOTUNE, stdout=subprocess.PIPE).stdout.split()[-1])
    print(f"tunebench {ours:.1f} s, max-autotune {theirs:.1f} s: a share of {ours / theirs:.2f}")
    return ours <= SHARE_OF_MAX_AUTOTUNE * theirs


def suite(results):
    if Path(results).exists():
        sys.exit(f"{results} exists, so not every job would be due. Name a new folder.")
    seconds = tuning_s(results)
    print(f"The default suite took {seconds:.0f} s on {os.cpu_count()} cores.")
    return seconds < SUITE_S


if __name__ == "__main__":
    if sys.argv[1:2] not in (["resnet"], ["suite"]):
        sys.exit(__doc__)
    for model in settings_from({}).models:
        open_network(model.source)
    sys.exit(not {"resnet": resnet, "suite": suite}[sys.argv[1]](*sys.argv[2:]))
