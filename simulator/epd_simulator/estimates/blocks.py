"""The blocks of which a language model's layers are made. Each has a norm before it and an all-reduce after it."""

from dataclasses import dataclass

Matrix = tuple[float, float]
"""Its inputs and its outputs, on one rank."""


@dataclass(frozen=True)
class Attention:
    """This is multi-head or grouped-query attention."""

    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    has_gate: bool = False

    def matrices(self, hidden: int, tensor: int) -> list[Matrix]:
        queries = self.heads * self.head_size / tensor
        return [(hidden, queries * (1 + self.has_gate) + self.cached(tensor)), (queries, hidden)]

    def cached(self, tensor: int) -> float:
        """Return the numbers that one rank keeps for a token. Ranks share a head if there are too few."""
        return 2 * self.head_size * max(1, self.kv_heads / tensor)

    def pair_flops(self, tensor: int) -> float:
        """Return the operations for one query and one key of a prompt."""
        return 4 * self.heads * self.head_size / tensor

    def allows(self, tensor: int) -> bool:
        return self.heads % tensor == 0 and max(self.kv_heads, tensor) % min(self.kv_heads, tensor) == 0


@dataclass(frozen=True)
class LatentAttention:
    """This is MLA. Every rank keeps the whole latent of each token."""

    heads: int
    query_rank: int
    """0 if the queries are not compressed."""
    kv_rank: int
    key_size: int
    rope_size: int
    value_size: int
    window: None = None

    def matrices(self, hidden: int, tensor: int) -> list[Matrix]:
        heads = self.heads / tensor
        return [
            (hidden, self.query_rank + self.cached(tensor)),
            (self.query_rank or hidden, heads * (self.key_size + self.rope_size)),
            (self.kv_rank, heads * (self.key_size + self.value_size)),
            (heads * self.value_size, hidden),
        ]

    def cached(self, tensor: int) -> float:
        return self.kv_rank + self.rope_size

    def pair_flops(self, tensor: int) -> float:
        return 2 * self.heads * (self.key_size + self.rope_size + self.value_size) / tensor

    def allows(self, tensor: int) -> bool:
        return self.heads % tensor == 0


@dataclass(frozen=True)
class Recurrence:
    """This is linear attention or Mamba, which keeps a state of one size for each request."""

    heads: int
    projected: int
    """The outputs of its first matrix."""
    inner: int
    state_bytes: int
    is_mamba: bool = False

    def matrices(self, hidden: int, tensor: int) -> list[Matrix]:
        return [(hidden, self.projected / tensor), (self.inner / tensor, hidden)]

    def allows(self, tensor: int) -> bool:
        return self.heads % tensor == 0


@dataclass(frozen=True)
class Mlp:
    """This is a feed-forward network."""

    width: int
    has_gate: bool = True

    def matrices(self, hidden: int, tensor: int) -> list[Matrix]:
        return [(hidden, (1 + self.has_gate) * self.width / tensor), (self.width / tensor, hidden)]

    def allows(self, tensor: int) -> bool:
        return self.width % tensor == 0


@dataclass(frozen=True)
class Experts:
    """This is a mixture of experts. Every rank has a slice of each expert."""

    count: int
    chosen: int
    expert: Mlp
    shared: Mlp | None = None
    latent: int = 0
    """The size of the experts' inputs, if it is not the model's."""

    def matrices(self, hidden: int, tensor: int) -> list[Matrix]:
        """Return those that every token passes, without the router, which is never quantized."""
        shared = self.shared.matrices(hidden, tensor) if self.shared else []
        return shared + ([(hidden, self.latent), (self.latent, hidden)] if self.latent else [])

    def expert_weights(self, hidden: int, tensor: int) -> float:
        return weights(self.expert.matrices(self.latent or hidden, tensor))

    def allows(self, tensor: int) -> bool:
        return self.expert.allows(tensor)


Block = Attention | LatentAttention | Recurrence | Mlp | Experts


def weights(matrices: list[Matrix]) -> float:
    return sum(inputs * outputs for inputs, outputs in matrices)
