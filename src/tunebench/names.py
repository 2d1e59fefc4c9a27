"""A model's full name: its id, and for a decoder its workload too, as in `smollm2@tg128`.

Prefill and decode want different kernels, so jobs, budgets and recommendations go by full name.
Stored rows and plans keep the id, with the workload beside it.
"""

import re

MARK = "@"
"""No id can hold it."""
TOKEN_WORKLOAD = r"^(pp|tg)\d+$"


def tokens_in(workload: str | None) -> int | None:
    return int(workload[2:]) if workload and re.match(TOKEN_WORKLOAD, workload) else None


def full_name(model_id: str, workload: str | None) -> str:
    return f"{model_id}{MARK}{workload}" if tokens_in(workload) else model_id


def id_of(name: str) -> str:
    return name.partition(MARK)[0]


def id_from(text: str) -> str:
    """What is left of a source's name as an id."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:100] or "model"
