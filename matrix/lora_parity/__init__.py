"""Finds out whether transformers, vLLM and SGLang agree on a LoRA adapter, and which version breaks it."""

__version__ = "0.1.0"
