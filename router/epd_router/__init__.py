"""The router is one OpenAI endpoint in front of the encoder, prefill and decode pools."""
