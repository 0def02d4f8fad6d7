"""Where an item that has no offer is sought, the nearest place first."""

from epd_connector.contracts.settings import EncoderCacheSettings
from epd_connector.encoder.archive import Archive, Archives
from epd_connector.encoder.peers import Peers
from epd_connector.encoder.receiver import Source
from epd_connector.encoder.store import Store


def for_a_consumer(settings: EncoderCacheSettings, archives: Archives) -> list[Source]:
    return _reading(archives.shared, settings.buffer_size)


def for_an_encoder(settings: EncoderCacheSettings, memory: Store, archives: Archives, peers: Peers) -> list[Source]:
    sharing = settings.cross_encoder_cache
    own = [lambda fetch: memory.ready(fetch.identifier), *_reading(archives.offload, sharing.read_buffer_size)]
    return [*own, *_reading(archives.shared, sharing.read_buffer_size), peers.ask] if sharing.enabled else own


def _reading(archive: Archive | None, limit: int) -> list[Source]:
    return [lambda fetch: archive.read(fetch.identifier, limit)] if archive else []
