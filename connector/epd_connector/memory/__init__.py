"""Moving bytes in and out of tensors. These modules need torch, but not vLLM."""
