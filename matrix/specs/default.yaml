# yaml-language-server: $schema=spec.schema.json
# Does a LoRA adapter give the same answers in transformers, vLLM and SGLang?
# Put in your own model, adapter and cases, and the versions that you train and serve with.
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id, id@revision, or folder
adapters:
  ticket-router: ./ticket-router/adapter    # a folder or hub id; paths are relative to this file
  alpha-pattern: {synthetic: alpha_pattern} # random weights, scaled differently in some layers
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 8}

# Its answers count as right.
reference:
  engine: hf
  packages: {torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}

# Each list is an axis. The last release of each engine is the newest that this tool has been tried on.
matrix:
  - engine: vllm
    packages: {vllm: [0.31.0, 0.32.0, 0.36.0]}
  - engine: sglang
    packages: {sglang: 1.0.1}
