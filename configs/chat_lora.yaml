# LoRA on conversations, with every layer on the gated torus. Give yours as --data.source.
model:
  class_path: tam.training.LayerReplacement
  init_args:
    host: HuggingFaceTB/SmolLM2-135M-Instruct
    layers: all
    torus:
      depth: 1 # or 3: it must divide the host's 3 KV heads
      gate: true
    lora:
      rank: 8
    lm_steps: 200
    lm_lr: 3e-4
data:
  class_path: tam.training.TextData
  init_args:
    source: chats.jsonl # a line is {"messages": [{"role": "user", "content": "…"}, …]}
    seq_len: 512
    batch_size: 4
    validation_windows: 16
