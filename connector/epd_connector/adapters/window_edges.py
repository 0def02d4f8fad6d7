"""Keeps the one block that a sliding window has just left, because decode runs the last prompt token again.

vLLM frees a finished request's blocks outside the window before it calls the connector. For one prompt length in every
block's worth, that takes the oldest block that the last token attends to.
"""

from collections.abc import Iterable, Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request


class WindowEdges:
    def __init__(self, blocks: KVCacheManager) -> None:
        self._blocks = blocks
        groups = enumerate(blocks.kv_cache_config.kv_cache_groups)
        self._windows = [(index, group) for index, group in groups if group.sliding_window_reach]
        self._watched: dict[str, Request] = {}
        self._seen: dict[str, list[tuple[int, int, KVCacheBlock]]] = {}
        self._kept: dict[str, list[KVCacheBlock]] = {}

    def watch(self, request: Request) -> None:
        if self._windows:
            self._watched[request.request_id] = request

    def note(self, scheduled: Iterable[str]) -> None:
        """After each schedule, while the requests still own their edge blocks."""
        for request_id in self._watched.keys() & scheduled:
            last_token, owned = (
                self._watched[request_id].num_prompt_tokens - 1,
                self._blocks.get_blocks(request_id).blocks,
            )
            edges = [
                (i, max(0, last_token - group.sliding_window_reach) // group.block_size) for i, group in self._windows
            ]
            self._seen[request_id] = [(i, at, owned[i][at]) for i, at in edges if at < len(owned[i])]

    def keep(self, request_id: str, block_ids: Sequence[Sequence[int]]) -> list[list[int]]:
        """The request's blocks with its edges put back. Nothing has been allocated since vLLM freed them."""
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
