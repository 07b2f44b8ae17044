# Calibrate pythia-70m for 8,192 tokens, on a CPU.
model:
  class_path: tam.training.ContextExtension
  init_args:
    host: EleutherAI/pythia-70m
    length: 8192
    steps: 48
data:
  class_path: tam.training.LongTextData
  init_args:
    source: wikitext # or a folder of its files
checkpoint:
  every_n_steps: 16
trainer:
  gradient_clip_val: null # the raw gradient's norm says little about a whitened step
  log_every_n_steps: 1
