title: Sinusoidal sequences
description: >
  One layer of width 64, trained from scratch for 600 steps on sequences of 64 tokens that repeat
  every 16. Tested at that length, at 8 times that length, and on data of period 13. The control
  is ordinary attention with the usual rotary positions.
  Command: python evaluate.py experiments --config configs/experiments_sinusoidal.yaml.
base: periodic.yaml
seeds: [0, 1, 2]
set:
  data.kind: sinusoidal
  data.noise: 0.05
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
  depth_4_lambda_0: {model.torus.lambda_distance: 0}
  depth_4: {}
  depth_4_lambda_10: {model.torus.lambda_distance: 10}
  attention_fusion: {model.torus.fusion_mode: attention}
contrasts:
  The ring: [ring, control]
  The ring beside a window: [ring, sliding_window]
  A wrong period: [ring_period_13, ring]
  Depth: [depth_4_lambda_0, ring]
  The distance penalty: [depth_4, depth_4_lambda_0]
  A large penalty: [depth_4_lambda_10, depth_4_lambda_0]
