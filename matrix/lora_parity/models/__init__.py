"""This package treats models, tokenizers and adapters as files: it fetches, inspects, makes and repairs them."""
