# TopK sparse autoencoders of GPT-2's attention outputs, for `evaluate.py sfc`.
# The host may also be a checkpoint. This size suits a CPU; give a GPU far more steps.
model:
  class_path: eval.bias.SAETraining
  init_args:
    host: openai-community/gpt2
    layers: [9, 10]
    expansion: 4
    k: 32
    steps: 250
    lr: 4e-3
data:
  class_path: tam.training.TextData
  init_args:
    source: openwebtext
    seq_len: 64
    batch_size: 8
    validation_windows: 32
trainer:
  val_check_interval: 125
