"""Says which metadata can replace an item's bytes on prefill and decode engines.

vLLM lets a model declare the fields that size an item's placeholder. That is not always all that the model reads
outside its tower, and for a missing field it may assume a default and give another response with no error. An encoder
names the fields and not the model, so a set of fields is trusted only if it is complete for every model in vLLM's
registry that declares it. tests/connector/test_metadata.py has the judgement of each model.
"""

from collections.abc import Iterable

from epd_router.media.parts import Modality

COMPLETE: frozenset[tuple[Modality, frozenset[str]]] = frozenset(
    {
        ("image", frozenset({"image_grid_thw"})),
        ("image", frozenset({"llm_grid"})),
        ("video", frozenset({"video_grid_thw", "timestamps"})),
        ("video", frozenset({"video_grid_thw", "video_timestamps"})),
        ("audio", frozenset({"audio_num_tokens"})),
        ("audio", frozenset({"audio_feature_lengths"})),
    }
)


def is_complete(modality: Modality, fields: Iterable[str]) -> bool:
    """Return whether an engine makes the same prompt and positions from exactly these fields as from the bytes."""
    return (modality, frozenset(fields)) in COMPLETE
