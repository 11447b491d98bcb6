# Which transformers releases of 2023 change this adapter's answers under beam search?
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  ticket-router: ./ticket-router/adapter
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 8, num_beams: 4}

reference:
  engine: hf
  packages: {torch: 2.1.2, transformers: 4.35.2, peft: 0.4.0, accelerate: 0.20.3}

matrix:
  - engine: hf
    # In half precision, rounding alone can reorder beams.
    dtype: float32
    packages: {torch: 2.1.2, transformers: [4.32.1, 4.33.0, 4.36.0], peft: 0.4.0, accelerate: 0.20.3}
