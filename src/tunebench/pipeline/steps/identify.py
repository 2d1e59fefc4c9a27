"""On one of a cluster target's nodes: finds which host that is."""

from dataclasses import replace

from tunebench.errors import TunebenchError
from tunebench.files import write_json
from tunebench.pipeline.run import Run, RunFolder
from tunebench.pipeline.scheduling.local_hosts import find_local_hosts


def main(folder: RunFolder) -> None:
    run = folder.read(folder.root / "request.json", Run)
    try:
        local_hosts = find_local_hosts(run)
    except TunebenchError as error:
        raise TunebenchError(f"On target {folder.root.name}: {error}") from error
    write_json(folder.root / "identity.json", replace(run, local_hosts=local_hosts))
