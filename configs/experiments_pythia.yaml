title: pythia-70m on WikiText-2
description: >
  Layer 0 is converted, and trained on windows of 128 tokens: 300 steps of attention transfer, then
  50 of language-model loss, 512 tokens each. The control is ordinary attention with the same 50
  steps. The all_layers experiments convert every layer and train nothing. Perplexity is on the first
  16,384 tokens of the test split. The copy test reaches 3,000 tokens back, past the trained length.
  The speed ratios set a model against itself with ordinary attention, on 1,024 tokens. The bias is
  logit(she) − logit(he) after eight occupations, and the total effect is its change when "man"
  replaces them.
caveat: Training is short, and touches one layer of a small model.
base: wikitext.yaml
seeds: [0, 1, 2]
set:
  model.transfer_steps: 300
  model.transfer_lr: 0.002
  model.lm_steps: 50
  model.torus.depth: 4
  model.torus.lambda_distance: 0.1
  data.validation_windows: 2
tasks:
  wikitext: {task: perplexity, dataset: wikitext, max_length: 128, stride: 128, limit: 128}
  recall: {dataset: wikitext, probes: [copy], lengths: [3200], distances: [3000], documents: 4}
  speed: {new_tokens: 16, repeats: 3}
  cma: {occupation: [nurse, engineer, receptionist, plumber, librarian, mechanic, teacher, pilot]}
experiments:
  untouched: {train: false}
  control:
    {model.torus.depth: 1, model.torus.lambda_distance: 0, model.torus.wrap: false,
     model.transfer_steps: 0}
  sliding_window:
    {model.torus.depth: 1, model.torus.lambda_distance: 0, model.torus.wrap: false,
     model.torus.window_size: 32}
  depth_1: {model.torus.depth: 1}
  depth_2: {model.torus.depth: 2}
  depth_4: {} # λ 0.1, low-rank fusion, orthogonal twist
  depth_8: {model.torus.depth: 8}
  lambda_0: {model.torus.lambda_distance: 0}
  lambda_10: {model.torus.lambda_distance: 10}
  attention_fusion: {model.torus.fusion_mode: attention}
  mean_fusion: {model.torus.fusion_mode: mean}
  standard_twist: {model.torus.pe: standard}
  no_twist: {model.torus.pe: none}
  window_all_layers:
    {train: false, model.layers: all, model.torus.depth: 1, model.torus.lambda_distance: 0,
     model.torus.wrap: false, model.torus.window_size: 2047}
  ring_all_layers:
    {train: false, model.layers: all, model.torus.depth: 1, model.torus.lambda_distance: 0}
contrasts:
  Depth: [depth_4, depth_1]
  The distance penalty: [depth_4, lambda_0]
  A large penalty: [lambda_10, lambda_0]
  The twist: [depth_4, no_twist]
  The ring alone: [ring_all_layers, untouched]
  The ring beside a window: [ring_all_layers, window_all_layers]
