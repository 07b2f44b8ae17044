title: Sinusoidal sequences
description: >
  One layer of width 64, trained from scratch for 600 steps on sequences of 64 tokens:
  a quantised sum of three sines that repeats every 16 tokens, with noise.
  It is tested at that length, at 8 times that length, and on data of period 13.
  The control is ordinary attention with the usual rotary positions.
caveat: The ring is given the data's true period (except in ring_period_13), and the control is not.
base: periodic.yaml
seeds: [0, 1, 2]
set:
  data.kind: sinusoidal
  data.noise: 0.05
  model.torus.depth: 4
  model.torus.lambda_distance: 0.1
tasks:
  length_1x: {task: synthetic, kind: sinusoidal, noise: 0.05, length: 64}
  length_8x: {task: synthetic, kind: sinusoidal, noise: 0.05, length: 512}
  data_period_13: {task: synthetic, kind: sinusoidal, noise: 0.05, length: 64, period: 13}
experiments:
  control: {model.torus.depth: 1, model.torus.lambda_distance: 0, model.torus.wrap: false}
  sliding_window:
    {model.torus.depth: 1, model.torus.lambda_distance: 0, model.torus.wrap: false,
     model.torus.window_size: 63}
  ring: {model.torus.depth: 1, model.torus.lambda_distance: 0}
  ring_period_13: {model.torus.depth: 1, model.torus.lambda_distance: 0, model.torus.period: 13}
  depth_1: {model.torus.depth: 1}
  depth_2: {model.torus.depth: 2}
  depth_4: {} # λ 0.1, low-rank fusion, orthogonal twist
  lambda_0: {model.torus.lambda_distance: 0}
  lambda_10: {model.torus.lambda_distance: 10}
  attention_fusion: {model.torus.fusion_mode: attention}
  mean_fusion: {model.torus.fusion_mode: mean}
  window_4: {model.torus.window_size: 4}
  standard_twist: {model.torus.pe: standard}
  no_twist: {model.torus.pe: none}
contrasts:
  The ring: [ring, control]
  The ring beside a window: [ring, sliding_window]
  A wrong period: [ring_period_13, control]
  Depth: [depth_4, depth_1]
  The distance penalty: [depth_4, lambda_0]
  A large penalty: [lambda_10, lambda_0]
  The twist: [depth_4, no_twist]
