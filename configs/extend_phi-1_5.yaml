# Calibrate phi-1_5 for 8,192 tokens: under an hour on two CPU cores.
model:
  class_path: tam.training.ContextExtension
  init_args:
    host: microsoft/phi-1_5
    length: 8192
data:
  class_path: tam.training.LongTextData
  init_args:
    source: openwebtext # or a file of text
    validation_source: wikitext # another kind of text, so that mere adaptation does not count
checkpoint:
  every_n_steps: 12
trainer:
  precision: bf16-mixed # on a CPU without bfloat16 instructions, 32-true is faster
  gradient_clip_val: null # the raw gradient's norm says little about a whitened step
  log_every_n_steps: 1
