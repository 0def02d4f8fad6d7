"""An answer that was not streamed, or the last word of one that was."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec
from msgspec import Raw

EC_PARAMS = "ec_transfer_params"
KV_PARAMS = "kv_transfer_params"
TRANSFER_FIELDS = (EC_PARAMS, KV_PARAMS)

_NULL = Raw(b"null")
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_PARAMS: msgspec.json.Decoder[dict[str, Any] | None] = msgspec.json.Decoder(dict | None)


@dataclass(slots=True)
class Whole:
    fields: dict[str, Raw]
    ec_params: dict[str, Any]
    kv_params: dict[str, Any]

    @classmethod
    def parse(cls, body: bytes | Raw) -> Self:
        fields = _FIELDS.decode(body)
        ec, kv = _PARAMS.decode(fields.get(EC_PARAMS, _NULL)), _PARAMS.decode(fields.get(KV_PARAMS, _NULL))
        return cls(fields, ec or {}, kv or {})

    def for_client(self) -> bytes:
        return msgspec.json.encode(self.fields | {name: _NULL for name in TRANSFER_FIELDS if name in self.fields})
