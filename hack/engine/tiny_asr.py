"""tiny_asr.py TOKENIZER OUT_DIR: a random-weight GLM-ASR. It transcribes, and unlike Whisper it uses vLLM's caches."""

import sys

import torch
import transformers as tf

AUDIO = "<|audio|>"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>"

source, out = sys.argv[1:]
tf.logging.disable_progress_bar()
tokenizer = tf.Qwen2Tokenizer.from_pretrained(source, eos_token="<|im_end|>", pad_token="<|endoftext|>")
tokenizer.add_special_tokens({"additional_special_tokens": [AUDIO]})
tokenizer.chat_template = TEMPLATE

layers = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 1, "initializer_range": 0.08}
layers |= {"num_attention_heads": 2, "num_key_value_heads": 2}
config = tf.GlmAsrConfig(
    text_config=layers | {"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id},
    audio_config=dict(layers),
    audio_token_id=tokenizer.convert_tokens_to_ids(AUDIO),
    tie_word_embeddings=False,
)
torch.manual_seed(0)
tf.GlmAsrForConditionalGeneration(config).save_pretrained(out)
features = tf.WhisperFeatureExtractor(feature_size=128)
tf.GlmAsrProcessor(features, tokenizer, TEMPLATE, AUDIO, max_audio_len=30).save_pretrained(out)
