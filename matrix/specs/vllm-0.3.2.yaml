# vLLM issue 6800 on a GPU: vLLM 0.3.2 against the training stack that matched it, and the one that didn't.
# Looks for: the newer stack differs at `generation`, since its beam search no longer counts the prompt.
# That release's LoRA takes at most 33,024 tokens of vocabulary, so this is not the model of the other specs.
# Put in a trained adapter and cases of your own. Beams only part where answers end at different lengths, and in half
# precision it takes 8 changed answers to rule rounding out.
model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
adapters:
  plain: {synthetic: plain}
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 32, num_beams: 4}
device: cuda

reference:
  engine: vllm
  dtype: float16
  packages: {vllm: 0.3.2}

matrix:
  - engine: hf
    packages: {torch: 2.0.0, transformers: 4.31.0, accelerate: 0.20.3, peft: 0.4.0}
  - engine: hf
    packages: {torch: 2.1.2, transformers: 4.40.1, accelerate: 0.27.2, peft: 0.4.0}
