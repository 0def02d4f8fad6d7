"""One OpenAI endpoint in front of the encoder, prefill and decode pools."""
