"""Does a model's ONNX export tune to within 10% of its safetensors twin?

    python benchmarks/onnx_twins.py [FLAG...]

Saves ResNet-18 and MiniLM both ways with the same random weights, and tunes all four in one run.
The flags go to `tunebench tune` in place of USUAL_FLAGS. Needs PyTorch, timm and transformers.
Exits with 1 on a miss.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
import timm
import torch
from safetensors.torch import save_file
from transformers import BertConfig, BertModel

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.exports import LastHidden, export, settled

USUAL_FLAGS = "--batch 1 --batch 32 --math fp16"
MODELS, WORST_RATIO = ("resnet18", "minilm"), 1.1


def save_twins(folder):
    images, ids = torch.randn(2, 3, 224, 224), torch.ones(2, 128, dtype=torch.int64)
    resnet = settled(timm.create_model("resnet18", zero_init_last=False), images)
    save_file(resnet.state_dict(), folder / "resnet18.safetensors")
    export(resnet, {"pixels": images}, folder / "resnet18.onnx", "torchscript")
    minilm = BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536))
    minilm.save_pretrained(folder / "minilm")
    mask = (torch.arange(128) < torch.tensor([[100], [128]])).long()
    inputs = {"input_ids": ids, "attention_mask": mask}
    export(LastHidden(minilm), inputs, folder / "minilm.onnx", "torchscript")
    sources = {"resnet18": "resnet18.safetensors", "minilm": "minilm"}
    sources |= {f"{name}-onnx": f"{name}.onnx" for name in MODELS}
    return [{"id": name, "source": source} for name, source in sources.items()]


def main(flags):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        config = {"models": save_twins(folder), "backends": ["cuda", "library"]}
        config |= {"results": str(folder / "results"), "energy_seconds": 0, "ceilings": False}
        (file := folder / "twins.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "tunebench", "tune", "--config", file, *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        rows = pl.read_parquet(folder / "results/*/timings.parquet")
    plans = rows.filter("selected", boundary="model").sort("model", "batch", "math")
    ms = {row[:3]: row[3] for row in plans.select("model", "batch", "math", "median_ms").rows()}

    print("| model | batch | math | safetensors ms | ONNX ms | ratio |\n|---|--:|---|--:|--:|--:|")
    ratios = []
    for (model, batch, math), own in ms.items():
        if model in MODELS:
            ratios.append((exported := ms[f"{model}-onnx", batch, math]) / own)
            print(f"| {model} | {batch} | {math} | {own:.4f} | {exported:.4f} | {ratios[-1]:.3f} |")
    return int(max(ratios) > WORST_RATIO)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or USUAL_FLAGS.split()))
