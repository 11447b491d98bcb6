"""What the tool writes for llama.cpp and Ollama, and what it reads in a user's GGUF files."""
