# In which ways can each release of vLLM and SGLang be given an adapter's new weights while it runs?
# `nox -s tables` publishes it in results/swaps.
model: ./embedded/model
adapters:
  ticket-router: ./embedded/adapter
cases: ./ticket-router/four-cases.jsonl
generation: {max_new_tokens: 4}
checks: [adapter, batch, swap]
stress: none

reference:
  engine: hf
  packages: {torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}

matrix:
  - {engine: vllm, packages: {vllm: [0.27.1, 0.31.0, 0.32.0]}, settings: {kernels: native}}
  - {engine: vllm, packages: {vllm: [0.32.0, 0.36.0]}, settings: {kernels: triton}}
  - {engine: vllm-server, packages: {vllm: [0.27.1, 0.31.0, 0.32.0]}, settings: {kernels: native}}
  - {engine: vllm-server, packages: {vllm: 0.36.0}, settings: {kernels: triton}}
  - {engine: sglang, packages: {sglang: [0.5.20, 1.0.1]}}
  - {engine: sglang-server, packages: {sglang: [0.5.20, 1.0.1]}}
