"""A stand-in for llama-bench, for the builds and failures that the real one here cannot show."""

import json
import sys

SCRIPT = """#!{python} -S
import json, os, sys, time
from pathlib import Path

told = json.loads({told!r})
if sys.argv[1:] == ["--list-devices"]:
    sys.exit(print("Available devices:\\n  " + told["device"]))
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
seen = {{"flags": flags, "pid": os.getpid(), "environment": dict(os.environ)}}
Path(__file__).with_name("call.json").write_text(json.dumps(seen))
time.sleep(told["hangs"] * 600 * (flags["-fa"] == "0"))
result = {{
    "build_commit": "abc1234", "build_number": 9000, "cpu_info": "Some CPU",
    "n_gpu_layers": int(flags["-ngl"]), "n_prompt": int(flags["-p"]), "n_gen": int(flags["-n"]),
    "devices": flags["-dev"], "samples_ns": [2_000_000] * int(flags["-r"]),
    "n_depth": int(flags.get("-d", 0)),
}}
print(told["prints"] or json.dumps([result | told["result"]]))
"""
CUDA = {"backends": "CUDA", "gpu_info": "NVIDIA H100 80GB HBM3"}
CPU = {"backends": "CPU", "gpu_info": ""}


def write_llama_bench(folder, sees_cuda=False, result=None, hangs=False, prints=None):
    """It `hangs` only without flash attention. Each call leaves what it saw in call.json."""
    told = {
        "device": "CUDA0: NVIDIA H100 (81000 MiB)" if sees_cuda else "BLAS: OpenBLAS (0 MiB)",
        "result": (CUDA if sees_cuda else CPU) | (result or {}),
        "hangs": hangs,
        "prints": prints,
    }
    path = folder / "llama-bench"
    path.write_text(SCRIPT.format(python=sys.executable, told=json.dumps(told)))
    path.chmod(0o755)
    return str(path)
