# SGLang 0.4.0 against 0.4.2.post4, with Llama 3.1 8B. The model is gated: set HF_TOKEN.
# Looks for: a boundary between the two releases, and whether it is in the base model, the adapter or decoding.
model: meta-llama/Llama-3.1-8B-Instruct
adapters:
  plain: {synthetic: plain}
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 32}
device: cuda

reference:
  engine: hf
  packages: {torch: 2.5.1, transformers: 4.48.3, peft: 0.14.0}

matrix:
  - engine: sglang
    dtype: bfloat16
    packages: {sglang: [0.4.0, 0.4.2.post4]}
    # 0.4.0 is unresolvable until you name FlashInfer's own index for CUDA 12.4 and torch 2.4, from its
    # installation page:
    # indexes: [URL]
