"""The two links between pools. Their defaults and rules are the connectors' own."""

from epd_connector.settings import EncoderCacheSettings, KVCacheSettings
from epd_operator.spec.base import Port, Section
from epd_operator.spec.units import Duration, Size

_ENCODER = EncoderCacheSettings()
_KV = KVCacheSettings()


class EncoderCache(Section):
    port: Port = _ENCODER.port
    """The first of the two ports that an encoder listens on."""

    buffer_size: Size = _ENCODER.buffer_size
    """The most host memory that each rank holds in embeddings."""

    control_timeout: Duration = _ENCODER.control_timeout
    """How long a peer has to connect and prove the key, and to take a message about a lease."""

    transfer_timeout: Duration = _ENCODER.transfer_timeout
    """How long one transfer of embeddings may take."""

    lease_timeout: Duration = _ENCODER.lease_timeout
    """How long an encoder keeps embeddings that nobody has read. Longer than transferTimeout."""

    def settings(self, fingerprint: str = "") -> EncoderCacheSettings:
        return EncoderCacheSettings(
            port=self.port,
            buffer_size=self.buffer_size,
            control_timeout=self.control_timeout,
            transfer_timeout=self.transfer_timeout,
            lease_timeout=self.lease_timeout,
            fingerprint=fingerprint,
        )


class KVCache(Section):
    port: Port = _KV.port
    """The first port that a prefill engine listens on. Each of its ranks takes two."""

    buffer_size: Size = _KV.buffer_size
    """The most host memory that each rank uses to stage pages between the accelerator and the network."""

    control_timeout: Duration = _KV.control_timeout
    """How long a peer has to connect and prove the key, and to take a message about a lease."""

    transfer_timeout: Duration = _KV.transfer_timeout
    """How long one request's transfer may take before decode computes the prompt itself."""

    lease_timeout: Duration = _KV.lease_timeout
    """How long prefill keeps pages that nobody has read. Longer than transferTimeout."""

    def settings(self, fingerprint: str = "") -> KVCacheSettings:
        return KVCacheSettings(
            port=self.port,
            buffer_size=self.buffer_size,
            control_timeout=self.control_timeout,
            transfer_timeout=self.transfer_timeout,
            lease_timeout=self.lease_timeout,
            fingerprint=fingerprint,
        )
