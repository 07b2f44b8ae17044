# Convert layer 0 of a 70M model and train it, on a CPU, with text that needs no download.
model:
  class_path: tam.training.LayerReplacement
  init_args:
    host: EleutherAI/pythia-70m
    layers: [0]
    torus:
      depth: 4
    transfer_steps: 200
    lm_steps: 20
data:
  class_path: tam.training.TextData
  init_args:
    source: pydoc
    seq_len: 128
    batch_size: 4
    validation_windows: 16
trainer:
  val_check_interval: 120
