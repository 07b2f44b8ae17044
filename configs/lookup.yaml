# A small model from scratch, on facts and questions about them. Only the answers are learned.
model:
  class_path: tam.training.FromScratch
  init_args:
    d_model: 64
    n_heads: 4
    n_layers: 2
    torus:
      depth: 4
      lambda_distance: 0
    steps: 1000
    lr: 3e-3
data:
  class_path: tam.training.SyntheticData
  init_args:
    kind: multikey
    vocab_size: 48
    seq_len: 31
    batch_size: 32
trainer:
  val_check_interval: 200
