# torch × transformers × vLLM × SGLang × CUDA, for a GPU. `lora-parity plan` shows its disk: each torch takes 5 GB.
# Looks for: which training stacks and serving stacks give the same answers, and the step at which one stops.
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  ticket-router: ./ticket-router/adapter
  rslora: {synthetic: rslora}
cases: ./ticket-router/cases.jsonl
generation: {max_new_tokens: 8}
device: cuda

reference:
  engine: hf
  packages: {torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}

# An engine's release decides its torch. Each CUDA has the releases that the default index has built for it.
matrix:
  - {engine: hf, cuda: "12.8", packages: {torch: 2.10.0, transformers: [4.57.6, 5.19.0]}}
  - {engine: hf, cuda: "13.0", packages: {torch: 2.13.0, transformers: [4.57.6, 5.19.0]}}
  - {engine: vllm, cuda: "12.8", packages: {vllm: 0.19.1}}
  - {engine: vllm, cuda: "13.0", packages: {vllm: [0.31.0, 0.32.0]}}
  - {engine: sglang, cuda: "12.8", packages: {sglang: 0.5.10}}
  - {engine: sglang, cuda: "13.0", packages: {sglang: 0.5.20}}
