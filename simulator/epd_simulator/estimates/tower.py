"""This reads a vision tower from a config."""

from dataclasses import dataclass

from epd_simulator.estimates.blocks import Attention, Matrix, Mlp, weights
from epd_simulator.estimates.config import Section
from epd_simulator.estimates.defaults import TOWER_DEFAULTS

_FAMILIES = {name: name for name in TOWER_DEFAULTS} | {"kimi": "moonvit", "qwen2_5_omni": "qwen2_5_vl"}
_FAMILIES |= {"qwen3_omni": "qwen3_vl"}
"""By the start of a `model_type`."""
_TILED = "siglip", "clip", "idefics3", "smolvlm", "intern", "llama4"


@dataclass(frozen=True)
class Tower:
    """This is a vision transformer and its projector."""

    family: str
    layers: int
    hidden: int
    heads: int
    mlp: Mlp
    patches: float
    """For each of the language model's tokens."""
    window: int
    """The patches of a tile or a window."""
    global_layers: int
    """These attend to a whole image, and the others to a window."""
    outputs: int
    """The embeddings of one token. Deepstack has more than one."""

    def matrices(self, tensor: int) -> list[Matrix]:
        """Return those of one layer."""
        attention = Attention(self.heads, self.heads, self.hidden // self.heads)
        return attention.matrices(self.hidden, tensor) + self.mlp.matrices(self.hidden, tensor)

    def projector(self, language_hidden: int, tensor: int) -> list[Matrix]:
        """Return two matrices for each output. A tower that merges many patches pools them first."""
        merged = self.hidden * min(self.patches, 4)
        return [(merged, merged / tensor), (merged / tensor, language_hidden)] * self.outputs

    def weights(self, language_hidden: int) -> float:
        return self.layers * weights(self.matrices(1)) + weights(self.projector(language_hidden, 1))


def read_tower(model: Section) -> Tower | None:
    """Return the tower of a model that has a `vision_config`, or None if its family is unknown."""
    if (found := model.child("vision_config")) is None or (family := _family(found.kind or model.kind)) is None:
        return None
    vision = Section({**TOWER_DEFAULTS[family], **found.fields}, found.path)
    layers = vision.size("vt_num_hidden_layers", "depth", "num_hidden_layers")
    hidden = vision.size("vt_hidden_size", "embed_dim", "hidden_size")
    heads = vision.size("vt_num_attention_heads", "num_heads", "num_attention_heads")
    if heads > hidden:
        raise vision.error("hidden_size", f"must be at least the {heads} heads")
    if family == "qwen2_vl":
        width = round(hidden * vision.ratio("mlp_ratio"))
    else:
        width = vision.size("vt_intermediate_size", "intermediate_size")
    window, global_layers = 0, layers
    if family in _TILED:
        window, global_layers = max(1, vision.area("image_size") // vision.area("patch_size")), 0
    elif family == "qwen2_5_vl":
        window = vision.area("window_size") // vision.area("patch_size")
        global_layers = min(layers, len(vision.items(int, "fullatt_block_indexes")))
    mlp = Mlp(width, has_gate=family in ("qwen2_5_vl", "pixtral"))
    outputs = 1 + len(vision.items(int, "deepstack_visual_indexes"))
    patches = _patches(model, vision, family, window)
    return Tower(family, layers, hidden, heads, mlp, patches, window, global_layers, outputs)


def _family(kind: str) -> str | None:
    return next((family for start, family in _FAMILIES.items() if kind.startswith(start)), None)


def _patches(model: Section, vision: Section, family: str, tile: int) -> float:
    if family == "intern":
        return model.ratio("downsample_ratio") ** -2
    if family == "llama4":
        return vision.ratio("pixel_shuffle_ratio") ** -2
    if tile and model.has("mm_tokens_per_image"):
        return tile / model.size("mm_tokens_per_image")
    merges = (vision, "spatial_merge_size"), (vision, "merge_kernel_size")
    for section, name in (*merges, (model, "spatial_merge_size"), (model, "scale_factor")):
        if section.has(name):
            return section.area(name)
    return 1
