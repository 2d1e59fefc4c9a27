"""Peak private memory (RssAnon) and time of `inspect`, `load` and the float64 reference.

    python benchmarks/host_memory.py

It needs Linux and no GPU. The checkpoints are Llama-shaped, in bf16, and sparse files of zeros.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from math import prod
from pathlib import Path

KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
MODELS = {"8B": (128256, 4096, 14336, 32, 32), "300M": (32000, 1024, 4096, 16, 16)}
GROUP = 4
"""Heads that share their keys and values."""
STOP_AT = 8e9
LOAD = "import sys, tunebench; model = tunebench.load(sys.argv[1], backend='cpu')"
REFERENCE = """
import sys, numpy
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.reference import exact_model
exact_model(open_network(sys.argv[1]).graph(Workload(prompt_tokens=8)), [numpy.ones((1, 8), int)])
"""
WORK = {
    ("8B", "inspect"): ["-m", "tunebench", "inspect"],
    ("300M", "load"): ["-c", LOAD],
    ("300M", "load, and a call on the CPU"): ["-c", f"{LOAD}; model([[1, 2, 3]])"],
    ("300M", "reference"): ["-c", REFERENCE],
}


def write_checkpoint(folder: Path, sizes: tuple[int, ...]) -> int:
    """Gives the number of parameters."""
    vocabulary, width, inner, layers, heads = sizes
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,)),
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (width, width)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (width // GROUP, width)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width)),
        "mlp.down_proj": (width, inner),
    }
    shapes = {f"model.layers.{n}.{k}": shape for n in range(layers) for k, shape in layer.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary, width))
    entries, end = {}, 0
    for name, shape in (shapes | {"model.norm": (width,)}).items():
        start, end = end, end + 2 * prod(shape)
        entries[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    config = {"model_type": "llama", "num_key_value_heads": heads // GROUP}
    (folder / "config.json").write_text(json.dumps(config | dict(zip(KEYS, sizes, strict=True))))
    return end // 2


def peak_bytes(arguments: list[str]) -> int:
    process, peak = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, 1024 * int(found[1]))
        if peak > STOP_AT:
            process.kill()
        time.sleep(0.005)
    if process.returncode and peak <= STOP_AT:
        sys.exit(f"{arguments} failed.")
    return peak


def main() -> None:
    for (model, work), arguments in WORK.items():
        with tempfile.TemporaryDirectory() as folder:
            parameters = write_checkpoint(Path(folder), MODELS[model])
            start, peak = time.perf_counter(), peak_bytes([*arguments, folder])
            print(
                f"{model} {work}: {peak / 1e9:.2f} GB, {peak / parameters:.2f} bytes a parameter, "
                f"{time.perf_counter() - start:.1f} s{', stopped' * (peak > STOP_AT)}"
            )


if __name__ == "__main__":
    main()
