# phi-1_5 with layer 0 on the gated torus, for a CPU. It starts as the host, so it needs no transfer.
model:
  class_path: tam.training.LayerReplacement
  init_args:
    host: microsoft/phi-1_5
    layers: [0]
    torus:
      depth: 1 # more has not paid: see RESULTS.md
      gate: true
    lm_steps: 60
    lm_lr: 1e-4
data:
  class_path: tam.training.TextData
  init_args:
    source: wikitext # or a folder of its files
    seq_len: 256
    batch_size: 2
    validation_windows: 4
trainer:
  precision: bf16-mixed # on a CPU without bfloat16 instructions, 32-true is faster
  log_every_n_steps: 1
  callbacks:
    - callbacks/mmlu_cpu.yaml
    - callbacks/cma.yaml
    - callbacks/weat.yaml
