"""An answer that was not streamed, or the last word of one that was."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec
from msgspec import Raw

EC_PARAMS = "ec_transfer_params"
KV_PARAMS = "kv_transfer_params"
TRANSFER_FIELDS = (EC_PARAMS, KV_PARAMS)

_CACHE_WRITES = {"prompt_tokens_details": "created_cache_tokens", "input_tokens_details": "cache_write_tokens"}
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

    def take_cache_writes_of(self, prefill: Self) -> None:
        """A decode engine counts only the tokens that it computed itself."""
        usage, theirs = (_PARAMS.decode(one.fields.get("usage", _NULL)) or {} for one in (self, prefill))
        for details, name in _CACHE_WRITES.items():
            if all(isinstance(one.get(details), dict) and name in one[details] for one in (usage, theirs)):
                usage[details][name] = theirs[details][name]
                self.fields["usage"] = Raw(msgspec.json.encode(usage))

    def for_client(self) -> bytes:
        return msgspec.json.encode(self.fields | {name: _NULL for name in TRANSFER_FIELDS if name in self.fields})
