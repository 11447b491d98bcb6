"""What vLLM and SGLang need in order to run without a GPU."""
