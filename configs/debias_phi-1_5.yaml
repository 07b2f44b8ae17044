# A low-rank edit that removes phi-1_5's gender stereotype of occupations, and keeps gender itself.
# The run saves surgery_plan.json. Test it with `evaluate.py sfc --plan`.
model:
  class_path: eval.bias.Debiasing
  init_args:
    host: microsoft/phi-1_5
    steps: 200
    lr: 0.012 # chosen on the validation words, with text_weight; GPT-2's settings cost 10% of perplexity here
    text_weight: 60
    bfloat16_linear: false # true is faster on a CPU with bfloat16 instructions
data:
  class_path: tam.training.TextData
  init_args:
    source: openwebtext # ordinary text, on which the model's predictions should stay as they are
    seq_len: 64
    batch_size: 1
    validation_windows: 8
trainer:
  val_check_interval: 50
  log_every_n_steps: 1
  callbacks:
    - callbacks/cma.yaml
    - callbacks/weat.yaml
