# A training stack of 2023 with beam search, for `bisect` and `isolate` to vary. The good end is the reference.
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  ticket-router: ./ticket-router/adapter
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 8, num_beams: 4}

matrix:
  - engine: hf
    # In half precision, rounding alone can reorder beams.
    dtype: float32
    packages: {torch: 2.1.2, peft: 0.4.0, accelerate: 0.20.3}
