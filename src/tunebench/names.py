"""A model's full name: its id, and where it has several workloads, one of them.

Examples are `smollm2@tg128` and `minilm@seq32`. Each workload wants its own kernels, so jobs and
recommendations go by full name. Stored rows and plans keep the id, with the workload beside it.
"""

import re

MARK = "@"
"""No id can hold it."""
TOKEN_WORKLOAD = r"^(?:pp|tg)(\d+)(?:-d\d+)?$"


def tokens_in(workload: str | None) -> int | None:
    """Those that are timed, and so not those of its depth."""
    return int(found[1]) if (found := re.match(TOKEN_WORKLOAD, workload or "")) else None


def full_name(model_id: str, workload: str | None, named_by_size: bool = False) -> str:
    return f"{model_id}{MARK}{workload}" if named_by_size or tokens_in(workload) else model_id


def counts_tokens(name: str) -> bool:
    """Whether a full name is that of a decoder's prompt or generation."""
    return bool(tokens_in(name.partition(MARK)[2]))


def id_of(name: str) -> str:
    return name.partition(MARK)[0]


def id_from(text: str) -> str:
    """What is left of a source's name as an id."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:100] or "model"
