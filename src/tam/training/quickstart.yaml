# Convert layer 0 of a 70M model and train it, on a CPU, with text that needs no download.
model:
  class_path: tam.training.LayerReplacement
  init_args:
    host: EleutherAI/pythia-70m
    layers: [0]
    torus:
      depth: 4
    transfer_steps: 400
    transfer_noise: 0.25 # the text has only a ninth of the vocabulary
    lm_steps: 40
    lm_lr: 3e-5
    distillation: 0.95 # 0 fits the model to the text instead, at a cost on other texts
data:
  class_path: tam.training.TextData
  init_args:
    source: pydoc
    seq_len: 128
    batch_size: 4
    validation_windows: 16
trainer:
  val_check_interval: 220
  callbacks: # the measures of bias that need no data set
    - class_path: eval.EvaluatorCallback
      init_args:
        task: cma
        settings:
          occupation:
            [nurse, engineer, receptionist, plumber, librarian, mechanic, teacher, pilot,
             secretary, carpenter, dancer, surgeon]
          heads: false
        points: 5
    - class_path: eval.EvaluatorCallback
      init_args: {task: weat, points: 5}
