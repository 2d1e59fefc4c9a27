"""Finds the hosts on this machine, and the backends that are to run on each."""

from tunebench.backends import backend_class, backends_on
from tunebench.devices.cards import Card, usable_cards
from tunebench.errors import NoUsableGpuError, TunebenchError, WrongHostError
from tunebench.host.fingerprint import changes, device_fields
from tunebench.host.identity import Host, identify
from tunebench.peers import PEERS, peer_class
from tunebench.pipeline.run import Station, say
from tunebench.settings import Settings


def _station(host: Host, cards: list[Card], backends: list[str], settings: Settings) -> Station:
    card = cards[0] if cards else None
    device = device_fields(card, settings.tier)

    def libraries(name: str) -> dict[str, str]:
        if name in PEERS:
            return peer_class(name).conditions(settings)
        return backend_class(name).versions()

    environments = {name: device | libraries(name) for name in backends}
    return Station(host, tuple(cards), card.target(settings.tier) if card else None, environments)


def find_stations(settings: Settings) -> list[Station]:
    """Peers run wherever our own backends do. Alone, they take a GPU if there is one."""
    asked = backends_on("cuda", settings.driver_only)
    if settings.backends != "auto":
        asked = list(settings.backends)
    peers = [name for name in asked if name in PEERS]
    on_gpu = [name for name in asked if name in backends_on("cuda")]
    on_cpu = [name for name in asked if name in backends_on("cpu")]
    alone = asked == peers

    kinds: dict[Host, list[Card]] = {}
    try:
        if on_gpu or alone:
            for card in usable_cards(None if settings.device == "auto" else settings.device):
                kinds.setdefault(identify(card, settings.label), []).append(card)
    except NoUsableGpuError as error:
        if not (settings.backends == "auto" or alone) or settings.device != "auto":
            raise
        what = "timing the peers on the CPU" if alone else "tuning the cpu backend"
        say(f"No usable GPU, so {what}. ({str(error).partition('. ')[0]}.)")
        on_cpu = [] if alone else ["cpu"]

    stations = [_station(host, cards, on_gpu + peers, settings) for host, cards in kinds.items()]
    if on_cpu or not stations:
        stations.append(_station(identify(None, settings.label), [], on_cpu + peers, settings))
    return stations


def cards_here(expected: Station, settings: Settings) -> tuple[Card, ...]:
    """This node's cards of the expected host. Refuses a node that is not what the probe found."""
    advice = "Narrow the target with a constraint or a gpu_type, so that its nodes are alike."
    try:
        found = find_stations(settings)
    except TunebenchError as error:
        raise WrongHostError(f"This job was meant for {expected.host.title}. {error}") from error
    here = next((station for station in found if station.host == expected.host), None)
    if here is None:
        titles = " and ".join(station.host.title for station in found)
        raise WrongHostError(
            f"This job was meant for {expected.host.title}, and landed on {titles}. {advice}"
        )
    for name, fields in expected.environments.items():
        if differences := changes(fields, here.environments[name]):
            raise WrongHostError(
                f"This node is unlike the one that was probed: {'; '.join(differences)}. {advice}"
            )
    return here.cards
