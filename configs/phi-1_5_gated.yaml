# phi-1_5 with layer 0 on the gated torus, for a CPU. It starts as the host, so it needs no transfer.
model:
  class_path: tam.training.LayerReplacement
  init_args:
    host: microsoft/phi-1_5
    layers: [0]
    torus:
      depth: 4
      gate: true
    lm_steps: 40
    lm_lr: 3e-5
data:
  class_path: tam.training.TextData
  init_args:
    source: wikitext # or a folder of its files
    seq_len: 256
    batch_size: 2
    validation_windows: 8
trainer:
  log_every_n_steps: 1
