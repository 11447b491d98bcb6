"""Writes and reads GGUF, the file format of llama.cpp and Ollama, with llama.cpp's own Python code."""
