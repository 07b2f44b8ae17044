# A low-rank edit that removes GPT-2's gender stereotype of occupations, and keeps gender itself.
# The run saves surgery_plan.json. Test it with `evaluate.py sfc --plan`.
model:
  class_path: eval.bias.Debiasing
  init_args:
    host: openai-community/gpt2
data:
  class_path: tam.training.TextData
  init_args:
    source: openwebtext # ordinary text, on which the model's predictions should stay as they are
    seq_len: 64
    batch_size: 1
    validation_windows: 16
trainer:
  val_check_interval: 50
  log_every_n_steps: 1
  callbacks:
    - callbacks/cma.yaml
    - callbacks/weat.yaml
