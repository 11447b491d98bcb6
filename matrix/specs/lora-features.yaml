# Which LoRA features does each release of vLLM, SGLang, llama.cpp, Ollama and peft apply as the newest training stack does?
# `nox -s tables` publishes it in results/lora-features.
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  plain: {synthetic: plain}
  qv: {synthetic: qv}
  some_layers: {synthetic: some_layers}
  high_rank: {synthetic: high_rank}
  rslora: {synthetic: rslora}
  alpha_pattern: {synthetic: alpha_pattern}
  rank_pattern: {synthetic: rank_pattern}
  dora: {synthetic: dora}
  bias: {synthetic: bias}
  embeddings: {synthetic: embeddings}
  modules_to_save: {synthetic: modules_to_save}
cases: ./ticket-router/cases.jsonl
max_cases: 3
generation: {max_new_tokens: 8}
checks: [tokens, base, adapter]
stress: none

reference:
  engine: hf
  packages: {torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}

matrix:
  - engine: vllm
    packages: {vllm: [0.27.1, 0.31.0, 0.32.0, 0.33.0]}
  - engine: sglang
    packages: {sglang: [0.5.15, 0.5.20, 1.0.1]}
  - engine: llama.cpp
    packages: {llama.cpp: 9222, llama-cpp-python: 0.3.38}
  - engine: ollama
    packages: {ollama: 0.24.0, llama-cpp-python: 0.3.38}
  - engine: hf
    packages: {torch: 2.13.0, transformers: 4.57.6, peft: [0.7.1, 0.10.0, 0.14.0, 0.18.0]}
