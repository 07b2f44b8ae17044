title: pythia-70m on WikiText-2
description: >
  Layer 0 is converted, and trained on windows of 128 tokens: 200 steps of attention transfer, then
  20 of language-model loss, 512 tokens each. The control is ordinary attention with
  the same 20 steps. Perplexity is on the first 8,192 tokens of the test split,
  and the copy test reaches 3,000 tokens back, past the trained length.
  Command: python evaluate.py experiments --config configs/experiments_pythia.yaml.
base: wikitext.yaml
seeds: [0]
set:
  model.transfer_steps: 200
  model.lm_steps: 20
  data.validation_windows: 2
tasks:
  wikitext: {task: perplexity, dataset: wikitext, max_length: 128, stride: 128, limit: 64}
  recall: {dataset: wikitext, probes: [copy], lengths: [3200], distances: [3000], documents: 3}
experiments:
  untouched: {train: false}
  control:
    {model.torus.depth: 1, model.torus.lambda_distance: 0, model.torus.wrap: false,
     model.transfer_steps: 0}
  depth_1: {model.torus.depth: 1}
  depth_2: {model.torus.depth: 2}
  depth_4: {}
  lambda_10: {model.torus.lambda_distance: 10}
  attention_fusion: {model.torus.fusion_mode: attention}
  no_twist: {model.torus.pe: none}
  ring_all_layers:
    {train: false, model.layers: all, model.torus.depth: 1, model.torus.lambda_distance: 0}
contrasts:
  Depth: [depth_4, depth_1]
  A large penalty: [lambda_10, depth_4]
  The twist: [depth_4, no_twist]
  The ring alone: [ring_all_layers, untouched]
