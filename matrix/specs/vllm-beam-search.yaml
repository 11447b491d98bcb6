# With vLLM's beam search as the reference, which training stack gives the same answers?
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  ticket-router: ./ticket-router/adapter
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 8, num_beams: 4}
checks: [tokens, base, adapter, greedy, generation]
# On a GPU, vLLM applies LoRA only in half precision, where rounding alone can reorder beams.
device: cpu

reference:
  engine: vllm
  packages: {vllm: 0.31.0}

matrix:
  - engine: hf
    packages: {torch: 2.1.2, transformers: [4.35.2, 4.36.0], peft: 0.4.0, accelerate: 0.20.3}
