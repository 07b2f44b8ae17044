# TopK sparse autoencoders of phi-1_5's attention outputs, for `evaluate.py sfc`.
# The layers are those of the six strongest heads in `cma`. This size suits a CPU; give a GPU far more steps.
model:
  class_path: eval.bias.SAETraining
  init_args:
    host: microsoft/phi-1_5
    layers: [16, 19, 21, 22]
    expansion: 1
    k: 32
    steps: 128
    lr: 4e-3
    dead_after: 5000
data:
  class_path: tam.training.TextData
  init_args:
    source: openwebtext
    seq_len: 64
    batch_size: 4
    validation_windows: 8
trainer:
  precision: 32-true # on a CPU with bfloat16 instructions, bf16-mixed is faster
  val_check_interval: 128
