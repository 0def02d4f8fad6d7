"""tiny_audio.py TOKENIZER OUT_DIR: a random-weight Qwen2-Audio, whose gibberish depends on the sound."""

import sys

import torch
import transformers as tf

AUDIO_TOKENS = ["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}"
    "{% if c.type == 'audio' %}" + "".join(AUDIO_TOKENS) + "{% else %}{{ c.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)

source, out = sys.argv[1:]
tf.logging.disable_progress_bar()
tokenizer = tf.Qwen2Tokenizer.from_pretrained(source, eos_token="<|im_end|>", pad_token="<|endoftext|>")
tokenizer.add_special_tokens({"additional_special_tokens": AUDIO_TOKENS})
tokenizer.chat_template = TEMPLATE

config = tf.Qwen2AudioConfig(
    text_config={
        "model_type": "qwen2",
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.08,
        "eos_token_id": tokenizer.eos_token_id,
    },
    audio_config={"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 64},
    audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    initializer_range=0.08,
)
torch.manual_seed(0)
tf.Qwen2AudioForConditionalGeneration(config).save_pretrained(out)
tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(feature_size=128), tokenizer, TEMPLATE).save_pretrained(out)
