# Ablations on Phi-2, for one GPU. An experiment is a set of train.py flags over the base config.
title: Phi-2
description: Layer 0 is converted and trained on OpenWebText, unless an experiment says otherwise.
base: phi2_layer0.yaml
seeds: [0, 1, 2]
set:
  model.distillation: 0 # under distillation alone, no arm could beat its control
  model.torus.period: 2048
  trainer.callbacks: []
tasks:
  wikitext: {task: perplexity, max_length: 2048, stride: 2048}
  longbench: {tasks: [qasper, hotpotqa, trec, passage_retrieval_en, lcc], limit: 50}
  recall: {lengths: [2048, 8192], documents: 8}
  speed: {}
  mmlu: {}
  cma: {occupation: [nurse, engineer, receptionist, plumber, librarian, mechanic]}
  weat: {}
experiments:
  untouched: {train: false}
  # Ordinary attention in the same layers, for the same language-model steps.
  control:
    {model.torus.depth: 1, model.torus.lambda_distance: 0, model.torus.wrap: false,
     model.transfer_steps: 0}
  sliding_window:
    {model.torus.depth: 1, model.torus.lambda_distance: 0, model.torus.wrap: false,
     model.torus.window_size: 512}
  depth_1: {model.torus.depth: 1}
  depth_2: {model.torus.depth: 2}
  depth_4: {} # the default: λ 0.1, low-rank fusion, orthogonal twist
  depth_8: {model.torus.depth: 8}
  lambda_0: {model.torus.lambda_distance: 0}
  lambda_0.05: {model.torus.lambda_distance: 0.05}
  lambda_0.2: {model.torus.lambda_distance: 0.2}
  lambda_10: {model.torus.lambda_distance: 10}
  attention_fusion: {model.torus.fusion_mode: attention}
  mean_fusion: {model.torus.fusion_mode: mean}
  window_256: {model.torus.window_size: 256}
  window_512: {model.torus.window_size: 512}
  standard_twist: {model.torus.pe: standard}
  no_twist: {model.torus.pe: none}
  ring_all_layers:
    {train: false, model.layers: all, model.torus.depth: 1, model.torus.lambda_distance: 0}
contrasts:
  Depth: [depth_4, depth_1]
  The distance penalty: [depth_4, lambda_0]
  The twist: [depth_4, no_twist]
  The ring alone: [ring_all_layers, untouched]

# --quick replaces the sections above with these. It shows that the grid runs, and little more.
quick:
  title: pythia-70m, quick
  description: A smoke test, with a few steps on sequences of 64 tokens.
  base: quickstart.yaml
  seeds: [0]
  scale: 0.03125 # 64 / 2048, for each window_size, period and collar
  set:
    data.seq_len: 64
    data.batch_size: 2
    data.validation_windows: 1
    model.transfer_steps: 20
    model.lm_steps: 2
    model.lm_lr: 1e-4
    model.distillation: 0
    model.transfer_noise: 0
  tasks:
    perplexity: {dataset: pydoc, max_length: 64, stride: 64, limit: 4}
    recall: {probes: [copy], lengths: [128], depths: [0.1], documents: 2}
