"""A fingerprint changes with the code, and with nothing else."""

import pytest

from tunebench.code_hash import code_hash

PYTHON = (
    '"""Doc."""\nfrom tunebench.ir import ops\nimport fast as way\ndef f(x):\n    return x + 1\n'
)
CUDA = '// Doc.\n#define N 4\nint f() { return N; /* Why. */ }\nauto s = "a // b";\n'


def hash_of(folder, name, text):
    (folder / name).write_text(text)
    return code_hash([folder / name])


@pytest.mark.parametrize(
    ("suffix", "old", "new", "same"),
    [
        (".py", "Doc.", "Another.", True),
        (".py", "    return x + 1", '    """Adds."""\n    return (\n x + 1)  # One.', True),
        (".py", "tunebench.ir", "tunebench.moved", True),
        (".py", "import fast", "import slow", False),
        (".py", "x + 1", "x + 1.0", False),
        (".py", "x + 1", "1 + x", False),
        (".cu", "// Doc.", "/* Two\nlines. */\n\n", True),
        (".cu", "Why.", "Because.", True),
        (".cu", "N 4", "N 8", False),
        (".cu", "4\nint", "4 int", False),
        (".cu", "// b", "// c", False),
        (".json", "Doc.", "Another.", False),
    ],
)
def test_only_code_counts(tmp_path, suffix, old, new, same):
    text = PYTHON if suffix == ".py" else CUDA
    assert old in text
    edited = hash_of(tmp_path, f"moved{suffix}", text.replace(old, new))
    assert (hash_of(tmp_path, f"first{suffix}", text) == edited) == same


def test_every_version_of_python_gives_one_hash(tmp_path):
    assert (
        hash_of(tmp_path, "a.py", PYTHON + "class C:\n    y = f'{f(1):>3}'\n") == "95ccd9b1ba10bbad"
    )
