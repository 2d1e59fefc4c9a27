"""Finds the hosts on this machine, and the backends that are to run on each."""

from tunebench.backends import BACKENDS, backend_class, backends_on
from tunebench.devices.cards import Card, usable_cards
from tunebench.errors import NoUsableGpuError
from tunebench.host.fingerprint import device_fields
from tunebench.host.identity import Host, identify
from tunebench.pipeline.run import Station, say
from tunebench.settings import Settings


def _station(host: Host, cards: list[Card], backends: list[str], tier: str) -> Station:
    card = cards[0] if cards else None
    device = device_fields(card, tier)
    environments = {name: device | backend_class(name).versions() for name in backends}
    return Station(host, tuple(cards), card.target(tier) if card else None, environments)


def find_stations(settings: Settings) -> list[Station]:
    backends = list(settings.backends)
    if settings.backends == "auto":
        backends = backends_on("cuda", settings.driver_only)
    on_gpu = [name for name in backends if BACKENDS[name].device == "cuda"]
    on_cpu = [name for name in backends if name not in on_gpu]

    kinds: dict[Host, list[Card]] = {}
    try:
        for card in (
            usable_cards(None if settings.device == "auto" else settings.device) if on_gpu else ()
        ):
            kinds.setdefault(identify(card, settings.label), []).append(card)
    except NoUsableGpuError as error:
        if settings.backends != "auto" or settings.device != "auto":
            raise
        say(f"No usable GPU, so tuning the cpu backend. ({str(error).partition('. ')[0]}.)")
        on_cpu = ["cpu"]

    stations = [_station(host, cards, on_gpu, settings.tier) for host, cards in kinds.items()]
    if on_cpu:
        stations.append(_station(identify(None, settings.label), [], on_cpu, settings.tier))
    return stations
