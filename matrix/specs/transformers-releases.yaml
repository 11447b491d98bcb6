# The last patch of every minor release of transformers, on one torch: which of them change this adapter's answers?
# `nox -s tables` publishes it in results/transformers-releases.
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  ticket-router: ./ticket-router/adapter
# Two of these four are the tickets whose best beam depends on the length penalty.
cases: ./ticket-router/four-cases.jsonl
generation: {max_new_tokens: 8, num_beams: 4}
checks: [tokens, base, adapter, greedy, generation, text]

reference:
  engine: hf
  packages: {torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}

matrix:
  - engine: hf
    packages: {torch: 2.13.0, transformers: ">=4.31"}
