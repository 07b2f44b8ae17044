title: pythia-70m with gates
description: >
  All six layers are converted at depth 4 with gates, and trained on WikiText-2 for 60 steps of 512
  tokens. The control is ordinary attention with the same batches, rates and number of trained
  parameters: it learns scales on its heads in place of gates. The plain run has those frozen.
  Perplexity is on the first 16,384 tokens of the test split, in windows of 128.
caveat: Training is short, and the model is small.
base: wikitext.yaml
seeds: [0, 1, 2]
set:
  model.transfer_steps: 0
  model.lm_steps: 60
  model.lm_lr: 3e-5 # at 1e-4, rounding alone parts two runs by several percent
  model.torus.depth: 4
  model.torus.gate: true
  data.validation_windows: 4
tasks:
  wikitext: {task: perplexity, dataset: wikitext, max_length: 128, stride: 128, limit: 128}
experiments:
  untouched: {train: false}
  just_converted: {train: false, model.layers: all}
  control: {model.layers: all, model.control: true}
  gated: {model.layers: all}
  plain: {model.layers: all, model.control: true, model.gate_lr: 0}
contrasts:
  The gates: [gated, plain]
  The control's scales: [control, plain]
