# SmolLM2-360M-Instruct learns to answer questions about 32,768 tokens, from chosen sectors. For a CPU.
model:
  class_path: tam.training.ContextExtension
  init_args:
    host: HuggingFaceTB/SmolLM2-360M-Instruct
    length: 32768
    sectors: 6
    collar_share: 0.25 # a local window of 2,048 tokens, for speed
    text_length: 10240 # sectors are read only past the trained 8,192
    steps: 48
    lr: 0.03
    passage: 96
    bfloat16_linear: false # true is faster on a CPU with bfloat16 instructions
data:
  class_path: tam.training.LongTextData
  init_args:
    source: openwebtext # or a file of text
    questions: squad_tuning # 16 articles. Or squad for its training set, or your own, or null
    few_shot: true
    validation_source: wikitext # another kind of text, so that mere adaptation does not count
    steps_per_text: 16
checkpoint:
  every_n_steps: 16
trainer:
  precision: 32-true
  gradient_clip_val: null # the raw gradient's norm says little about a whitened step
  log_every_n_steps: 1
