# A small model from scratch, on facts and questions about them. Only the answers are learned.
model:
  class_path: tam.training.FromScratch
  init_args:
    d_model: 32
    n_heads: 4
    n_layers: 2
    torus:
      depth: 4
      lambda_distance: 0
    steps: 600
    lr: 1e-2
data:
  class_path: tam.training.SyntheticData
  init_args:
    kind: multikey
    vocab_size: 288 # 16 keys, 16 values and their pairs
    seq_len: 39 # 8 facts
    batch_size: 32
trainer:
  val_check_interval: 300
