# What `nox -s gpu_check` runs: every engine on the GPU, with one fault whose answer is known.
# Looks for: ticket-router agrees everywhere; vLLM 0.31.0 and SGLang 0.5.20 ignore alpha_pattern.
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  ticket-router: ./ticket-router/adapter
  alpha-pattern: {synthetic: alpha_pattern}
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 8}
device: cuda

reference:
  engine: hf
  packages: &stack {torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}

matrix:
  - {engine: hf, cuda: "13.0", dtype: bfloat16, packages: *stack, settings: {attention: eager}}
  - {engine: [vllm, vllm-server], cuda: "13.0", packages: {vllm: 0.31.0}}
  - {engine: [sglang, sglang-server], cuda: "13.0", packages: {sglang: 0.5.20}}
