"""Finds the hosts on this machine, and the backends that are to run on each."""

from tunebench.backends import backend_class, backends_on
from tunebench.backends.plugins import plugged_backends
from tunebench.config.settings import Settings
from tunebench.devices.base import DeviceKind
from tunebench.devices.cards import Card, usable_cards
from tunebench.devices.identity import Host, identify
from tunebench.devices.toolchain import check_toolchain
from tunebench.engines import PEERS, engine_of, is_self_timed, readers_of
from tunebench.engines.plugins import plugged_peers
from tunebench.errors import LibraryMissingError, NoUsableGpuError, TunebenchError, WrongHostError
from tunebench.output import say
from tunebench.pipeline.run import LocalHost, Run
from tunebench.plan.fingerprint import changes, device_fields
from tunebench.store.rows import is_peer


def _local_host(
    host: Host, cards: list[Card], backends: list[str], settings: Settings
) -> LocalHost:
    card = cards[0] if cards else None
    device = device_fields(card, settings.tier)

    def libraries(name: str) -> dict[str, str]:
        if is_peer(name):
            return engine_of(name, settings.plugins).conditions(settings)
        return backend_class(name, settings.plugins).versions()

    environments = {name: device | libraries(name) for name in backends}
    if card and any("nvrtc" in fields for fields in environments.values()):
        check_toolchain(card)
    return LocalHost(host, tuple(cards), card.target(settings.tier) if card else None, environments)


def _usual_peers(run: Run) -> list[str]:
    """Those that are installed and read the file of some model, and plugins that take graphs."""
    settings, found = run.settings, []
    suffixes = {source.suffix for model in run.models for source in (model.source, *model.twins)}
    for name in (*PEERS, *plugged_peers(settings.plugins)):
        peer = engine_of(name, settings.plugins)
        if suffixes.intersection(peer.reads) or not (peer.reads or name in PEERS):
            try:
                peer.conditions(settings)
                found.append(name)
            except LibraryMissingError as error:
                say(f"Leaving out {name}. {error}")
    return found


def asked_backends(run: Run) -> list[str]:
    """On a cluster `auto` adds no peer, since the login node cannot tell what a node has."""
    if run.settings.backends != "auto":
        return list(run.settings.backends)
    if all(x.is_gguf if run.on_a_cluster else x.why_only_peers for x in run.models):
        return readers_of(".gguf")
    ours = backends_on("cuda", run.settings.driver_only)
    return ours if run.on_a_cluster else ours + _usual_peers(run)


def find_local_hosts(run: Run) -> tuple[LocalHost, ...]:
    """Peers run wherever our own backends do, and alone they take a GPU if there is one.

    One that cannot run on any of those hosts brings in the host that it can run on.
    """
    settings, asked = run.settings, asked_backends(run)
    peers = {
        name: engine_of(name, settings.plugins).devices(settings) for name in asked if is_peer(name)
    }
    on_gpu = [name for name in asked if name in backends_on("cuda")]
    on_cpu = [name for name in asked if name in backends_on("cpu")]
    alone = asked == list(peers)

    def peers_on(device: DeviceKind) -> list[str]:
        return [name for name, devices in peers.items() if device in devices]

    gpu_only = [name for name in peers if name not in peers_on("cpu")]
    kinds: dict[Host, list[Card]] = {}
    try:
        if on_gpu or gpu_only or (alone and peers_on("cuda")):
            for card in usable_cards(None if settings.device == "auto" else settings.device):
                kinds.setdefault(identify(card, settings.label), []).append(card)
    except NoUsableGpuError as error:
        optional = settings.backends == "auto" or (alone and not gpu_only)
        if not optional or settings.device != "auto":
            raise
        what = "timing the peers on the CPU" if alone else "tuning the cpu backend"
        say(f"No usable GPU, so {what}. ({str(error).partition('. ')[0]}.)")
        on_cpu = [] if alone else ["cpu"]

    plugged = list(plugged_backends(settings.plugins))
    if on_gpu and kinds:
        on_gpu += plugged
    elif plugged:
        say(f"Leaving out {' and '.join(plugged)}: a kernel plugin runs beside cuda or library.")
    beside_gpu = peers_on("cuda") if kinds else []
    local_hosts = [
        _local_host(host, cards, on_gpu + beside_gpu, settings) for host, cards in kinds.items()
    ]
    cpu_listed = any("cpu" in model.devices for model in settings.models)
    settled = {name for name in beside_gpu if not (cpu_listed and is_self_timed(name))}
    beside_cpu = [name for name in peers_on("cpu") if on_cpu or name not in settled]
    if on_cpu or beside_cpu:
        local_hosts.append(
            _local_host(identify(None, settings.label), [], on_cpu + beside_cpu, settings)
        )
    return tuple(local_hosts)


def cards_here(expected: LocalHost, run: Run) -> tuple[Card, ...]:
    """This node's cards of the expected host. Refuses a node that is not what the probe found."""
    advice = "Narrow the target with a constraint or a gpu_type, so that its nodes are alike."
    try:
        found = find_local_hosts(run)
    except TunebenchError as error:
        raise WrongHostError(f"This job was meant for {expected.host.title}. {error}") from error
    here = next((local for local in found if local.host == expected.host), None)
    if here is None:
        titles = " and ".join(local.host.title for local in found)
        raise WrongHostError(
            f"This job was meant for {expected.host.title}, and landed on {titles}. {advice}"
        )
    for name, fields in expected.environments.items():
        if differences := changes(fields, here.environments[name]):
            raise WrongHostError(
                f"This node is unlike the one that was probed: {'; '.join(differences)}. {advice}"
            )
    return here.cards
