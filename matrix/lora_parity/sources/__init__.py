"""Models, tokenizers and adapters: what identifies them, and getting them onto this machine."""
