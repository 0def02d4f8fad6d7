"""What `ec_connector_extra_config` and `kv_connector_extra_config` hold. The operator checks them with this code."""

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

MIN_BUFFER_SIZE = 1 << 20


class CacheSettings(BaseModel):
    """Settings of one bundled connector. Sizes are bytes, and timeouts are seconds."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, validate_default=True)

    port: int = Field(ge=1, le=65535)
    """The first port of the block that `epd_connector.ports` divides among the ranks."""

    buffer_size: int = Field(default=1 << 30, ge=MIN_BUFFER_SIZE)
    """The most host memory that one rank holds for this cache."""

    control_timeout: float = Field(default=30, gt=0)
    """How long a peer has to connect and prove the key, and to take a message about a lease."""

    transfer_timeout: float = Field(default=60, gt=0)
    """How long one transfer may take, its wait for a buffer or a thread included."""

    lease_timeout: float = Field(gt=0)
    """How long a producer keeps bytes that nobody has read."""

    encrypt: bool = False
    """Whether the bytes travel inside TLS. Engines exchange caches only when this is equal."""

    fingerprint: str = ""
    """Engines exchange caches only when this is equal."""

    @field_validator("lease_timeout")
    @classmethod
    def _outlasts_a_transfer(cls, lease: float, info: ValidationInfo) -> float:
        transfer = info.data.get("transfer_timeout")
        if transfer is not None and lease <= transfer:
            raise ValueError(f"must be longer than the transfer timeout ({transfer:g}s), or it can end mid-transfer")
        return lease


class EncoderCacheSettings(CacheSettings):
    """`buffer_size` bounds the embeddings that an encoder offers, and those that a consumer has fetched."""

    port: int = Field(default=14579, ge=1, le=65535)
    lease_timeout: float = Field(default=300, gt=0)


class KVCacheSettings(CacheSettings):
    """`buffer_size` bounds the staging buffers between the network and pages that a socket cannot reach directly."""

    port: int = Field(default=5600, ge=1, le=65535)
    lease_timeout: float = Field(default=120, gt=0)
