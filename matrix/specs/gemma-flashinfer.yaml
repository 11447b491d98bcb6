# Gemma 2 through vLLM's server, with and without FlashInfer. The model is gated: set HF_TOKEN.
# Looks for: a boundary along `attention`. Gemma 2 caps its attention logits and has a sliding window, and a backend
# that lacks either differs at `base`.
model: google/gemma-2-2b-it
adapters:
  plain: {synthetic: plain}
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 32}
device: cuda

reference:
  engine: hf
  packages: {torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}
  # SDPA leaves the cap out.
  settings: {attention: eager}

matrix:
  - engine: vllm-server
    dtype: bfloat16
    packages: {vllm: 0.31.0}
    settings: {attention: [flash_attention, flashinfer]}
