"""What a user gives llama.cpp's server or Ollama: GGUF files, and a command or a Modelfile."""
