"""tiny_qwen.py TOKENIZER OUT_DIR: a random-weight Qwen2.5-VL of 27M parameters (4 heads, 2 KV heads, M-RoPE).

Its output is gibberish, but deterministic and dependent on the image, so it serves equality tests.
"""

import json
import sys
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import save_file

VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}"
    "{% if c.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif c.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ c.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

source, out = sys.argv[1:]
tf.logging.disable_progress_bar()
tokenizer = tf.PreTrainedTokenizerFast(
    tokenizer_object=tf.AutoTokenizer.from_pretrained(source).backend_tokenizer,
    eos_token="<|im_end|>",
    pad_token="<|endoftext|>",
)
tokenizer.add_special_tokens({"additional_special_tokens": VISION_TOKENS})
tokenizer.chat_template = TEMPLATE
start, end, image, video = tokenizer.convert_tokens_to_ids(VISION_TOKENS)

config = tf.Qwen2_5_VLConfig(
    text_config={
        "vocab_size": len(tokenizer),
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.08,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]},
    },
    vision_config={
        "depth": 2,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_heads": 4,
        "out_hidden_size": 256,
        "fullatt_block_indexes": [1],
        "initializer_range": 0.08,
    },
    image_token_id=image,
    video_token_id=video,
    vision_start_token_id=start,
    vision_end_token_id=end,
)
torch.manual_seed(0)
tf.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(out)

size = {"shortest_edge": 56 * 56, "longest_edge": 512 * 512}
tf.Qwen2_5_VLProcessor(
    image_processor=tf.Qwen2VLImageProcessor(size=size),
    video_processor=tf.Qwen2VLVideoProcessor(size=size),
    tokenizer=tokenizer,
    chat_template=TEMPLATE,
).save_pretrained(out)

# A LoRA adapter on the first layer's keys and values, so that the base model's KV cache would give other answers.
adapter, layer = Path(out, "adapter"), "base_model.model.model.language_model.layers.0.self_attn"
adapter.mkdir(exist_ok=True)
targets, shapes = ["k_proj", "v_proj"], {"lora_A": (8, 256), "lora_B": (128, 8)}
weights = {
    f"{layer}.{name}.{half}.weight": torch.randn(shape) / 5 for name in targets for half, shape in shapes.items()
}
save_file(weights, adapter / "adapter_model.safetensors")
(adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": targets}))
