# Calibrate Phi-2 for 8,192 tokens, on one GPU. It has not been run on the real weights.
model:
  class_path: tam.training.ContextExtension
  init_args:
    host: microsoft/phi-2
    length: 8192
    steps: 400
    lr: 0.01
    passage: 1024
    questions: 24
data:
  class_path: tam.training.LongTextData
  init_args:
    source: wikitext # or a folder of its files
    steps_per_text: 4
    validation_texts: 4
checkpoint:
  every_n_steps: 100
trainer:
  precision: bf16-mixed
  gradient_clip_val: null # the raw gradient's norm says little about a whitened step
  log_every_n_steps: 1
