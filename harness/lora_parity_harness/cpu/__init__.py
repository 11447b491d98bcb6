"""This package holds what vLLM and SGLang need in order to run without a GPU."""
