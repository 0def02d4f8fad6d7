"""fetch_model.py HUB_ID: put a model's weights and settings in the Hugging Face cache, without its ONNX copies."""

import sys

import huggingface_hub

huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "*.safetensors", "*.jinja"])
