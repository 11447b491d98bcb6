"""Models, tokenizers and adapters as files: what identifies them, fetching, inspecting and making them."""
