"""This module keeps the blocks that local attention has just left, because decode runs the last prompt token again.

vLLM frees a finished request's blocks outside the next token's view before it calls the connector. At some prompt
lengths that takes blocks which the last token attends to: a sliding window's oldest, or a whole chunk.
"""

from collections.abc import Iterable, Iterator, Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request


class WindowEdges:
    """This takes a reference to each such block of a request, from its finish until its lease ends."""

    def __init__(self, blocks: KVCacheManager) -> None:
        self._blocks = blocks
        self._watched: dict[str, list[tuple[int, int]]] = {}  # each edge's group and position
        self._seen: dict[str, list[tuple[int, int, KVCacheBlock]]] = {}
        self._kept: dict[str, list[KVCacheBlock]] = {}

    def watch(self, request: Request) -> None:
        if edges := list(self._edges(request.num_prompt_tokens)):
            self._watched[request.request_id] = edges

    def note(self, scheduled: Iterable[str]) -> None:
        """Remember the edge blocks after each schedule, while the requests still own them."""
        for request_id in self._watched.keys() & scheduled:
            owned, edges = self._blocks.get_blocks(request_id).blocks, self._watched[request_id]
            self._seen[request_id] = [(group, at, owned[group][at]) for group, at in edges if at < len(owned[group])]

    def keep(self, request_id: str, block_ids: Sequence[Sequence[int]]) -> list[list[int]]:
        """Return the request's blocks with its edges put back. Nothing has been allocated since vLLM freed them."""
        whole = [list(ids) for ids in block_ids]
        for group, position, block in self._seen.get(request_id, ()):
            if whole[group][position] != block.block_id:
                self._blocks.block_pool.touch([block])
                self._kept.setdefault(request_id, []).append(block)
                whole[group][position] = block.block_id
        return whole

    def forget(self, request_id: str) -> None:
        self._watched.pop(request_id, None)
        self._seen.pop(request_id, None)

    def free(self, request_id: str) -> None:
        self._blocks.block_pool.free_blocks(self._kept.pop(request_id, ()))

    def _edges(self, tokens: int) -> Iterator[tuple[int, int]]:
        for group, manager in enumerate(self._blocks.coordinator.single_type_managers):
            first, stop = (manager.get_num_skipped_tokens(done) // manager.block_size for done in (tokens - 1, tokens))
            yield from ((group, position) for position in range(first, stop))
