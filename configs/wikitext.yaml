# Attention transfer alone, with the default settings: 300 steps of 512 tokens.
model:
  class_path: tam.training.LayerReplacement
  init_args:
    host: EleutherAI/pythia-70m
    layers: [0]
    lm_steps: 0
data:
  class_path: tam.training.TextData
  init_args:
    source: wikitext # or a folder of its files
    validation_windows: 16
trainer:
  val_check_interval: 150
