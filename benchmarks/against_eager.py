"""The tuned ResNet-18 against timm's own, run by PyTorch eager and replayed as a CUDA graph.

    snakemake --cores 1 tune && python benchmarks/against_eager.py [RESULTS]

Both sides are timed alike: the wall clock of a synchronised call, with the input on the device.
Ours includes copying the input in and the logits out; the graph replay is spared both.
Needs a GPU, PyTorch and timm. Exits with 1 if the logits differ, or tf32 or fp16 is not faster.
"""

import copy
import sys
import time
from functools import partial
from statistics import median

import cupy
import timm
import torch

import tunebench
from tunebench.ir.precision import PRECISIONS

REPOSITORY = "timm/resnet18.a1_in1k"
ROUNDS, CALLS = 5, 40


def graphed(upstream, images, math):
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = math != "fp32"
    form = {
        "dtype": torch.float16 if math == "fp16" else torch.float32,
        "memory_format": torch.channels_last,
    }
    model, x = copy.deepcopy(upstream).to(**form), images.to(**form)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            model(x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(x)
    return lambda keep=(model, x): graph.replay()


def wall_ms(*calls):
    """In turns, so that drift hits both alike."""
    samples = {call: [] for call in calls}
    for _ in range(ROUNDS):
        for call in calls:
            for _ in range(CALLS):
                start = time.perf_counter()
                call()
                torch.cuda.synchronize()
                samples[call].append(1e3 * (time.perf_counter() - start))
    return map(median, samples.values())


@torch.no_grad()
def main(results="results"):
    upstream, missed = (
        timm.create_model(f"hf_hub:{REPOSITORY}", pretrained=True).cuda().eval(),
        False,
    )
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| math | batch | tunebench ms | eager + graph ms | ratio | error against timm |")
    print("|---|--:|--:|--:|--:|--:|")
    for math in ("fp32", "tf32", "fp16"):
        model = tunebench.load(f"hf://{REPOSITORY}", results, math=math, strict=True)
        for batch in (1, 32):
            images = torch.randn(batch, 3, 224, 224, device="cuda")
            wanted = copy.deepcopy(upstream).double()(images.double())
            logits = model(images)
            error = float((torch.from_dlpack(logits) - wanted).norm() / wanted.norm())
            ours, theirs = wall_ms(
                partial(model, cupy.from_dlpack(images), out=logits),
                graphed(upstream, images, math),
            )
            print(
                f"| {math} | {batch} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} | "
                f"{error:.1e} |"
            )
            missed |= not error <= PRECISIONS[math].model_error or (
                math != "fp32" and ours >= theirs
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
