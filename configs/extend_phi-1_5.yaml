# phi-1_5 learns to answer questions about 16,384 tokens, from chosen sectors. For a CPU.
model:
  class_path: tam.training.ContextExtension
  init_args:
    host: microsoft/phi-1_5
    length: 16384
    sectors: 6
    far_share: 0.625 # for a fifth of the full cache
    select_steps: 24
    steps: 12
    lr: 0.03
    passage: 96
    bfloat16_linear: false # true is faster on a CPU with bfloat16 instructions
data:
  class_path: tam.training.LongTextData
  init_args:
    source: openwebtext # or a file of text
    questions: squad_tuning # 16 articles. Or squad for its training set, or your own, or null
    validation_source: wikitext # another kind of text, so that mere adaptation does not count
    steps_per_text: 12
checkpoint:
  every_n_steps: 12
trainer:
  precision: 32-true
  gradient_clip_val: null # the raw gradient's norm says little about a whitened step
  log_every_n_steps: 1
  callbacks:
    - class_path: eval.EvaluatorCallback
      init_args: {task: qa, settings: {lengths: [3072], documents: 1, questions: 24}, points: 2}
    - class_path: eval.EvaluatorCallback
      init_args: {task: mmlu, settings: {limit: 1, num_fewshot: 0}, points: 2}
    - callbacks/weat.yaml
