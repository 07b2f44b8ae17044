# The twin of extend_phi-1_5.yaml for Phi-2, on one GPU. It has not been run on the real weights.
model:
  class_path: tam.training.ContextExtension
  init_args:
    host: microsoft/phi-2
    length: 16384
    sectors: 6
    far_share: 0.625
    select_steps: 48
    steps: 400
    lr: 0.01
    passage: 512
    questions: 24
data:
  class_path: tam.training.LongTextData
  init_args:
    source: openwebtext # or a file of text
    questions: squad # or your own, or null
    validation_source: wikitext
    steps_per_text: 6
    validation_texts: 4
checkpoint:
  every_n_steps: 100
trainer:
  precision: bf16-mixed
  gradient_clip_val: null # the raw gradient's norm says little about a whitened step
  log_every_n_steps: 1
  callbacks:
    - class_path: eval.EvaluatorCallback
      init_args: {task: qa, settings: {lengths: [4096], documents: 1}, points: 5}
    - callbacks/mmlu.yaml
    - callbacks/weat.yaml
