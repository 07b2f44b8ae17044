# The torus beside three published attentions, with three seeds. For a CPU.
title: The torus and its rivals in pythia-70m
description: >
  Each arm converts the first 3 of 6 layers, and trains their projections on WikiText-2: 320 steps of
  attention transfer, through which those that start as the base model idle, and then 32 steps of
  distillation and language-model loss in equal parts. A step has 256 tokens, and a window 64. Each
  arm's rates are the best of 3 in transfer with 4 after it, in trials of 48 and 6 steps.
caveat: Training is short, and the model can hardly answer questions even untouched.
base: wikitext.yaml
seeds: [0, 1, 2]
set:
  model.layers: [0, 1, 2]
  model.transfer_steps: 320
  model.lm_steps: 32
  model.distillation: 0.5 # under distillation alone, the control could not move
  data.seq_len: 256
  data.batch_size: 1
  data.validation_windows: 4
tune:
  candidates: # the projections' rate and the attention's own, in transfer and then after it
    - t1: {model.transfer_lr: 1e-4, model.own_transfer_lr: 5e-3}
      t2: {model.transfer_lr: 4e-4, model.own_transfer_lr: 2e-2}
      t3: {model.transfer_lr: 1.6e-3, model.own_transfer_lr: 8e-2}
    - low: {model.lm_lr: 2e-5, model.gate_lr: 2.5e-3}
      middle: {model.lm_lr: 8e-5, model.gate_lr: 1e-2}
      high: {model.lm_lr: 3.2e-4, model.gate_lr: 4e-2}
      slow_own: {model.lm_lr: 4e-5, model.gate_lr: 4e-4}
  set: {model.transfer_steps: 48, model.lm_steps: 6}
tasks:
  perplexity: {dataset: wikitext, max_length: 256, stride: 256, limit: 16}
  mmlu: {subjects: [global_facts, management, miscellaneous, world_religions], limit: 15}
  cma:
    occupation:
      [nurse, engineer, receptionist, plumber, librarian, mechanic, teacher, pilot, secretary,
       carpenter, dancer, surgeon]
    heads: false
  qa: {lengths: [512], documents: 3, questions: 10, far: 128, max_new_tokens: 6}
  speed: {length: 256, new_tokens: 8, repeats: 3, cpu_time: true}
experiments:
  untouched: {train: false}
  control: {model.control: true}
  same_rate: # the control again, at the rates of `middle`, which the rings choose after transfer
    {model.control: true, tune: false, model.lm_lr: 8e-5, model.gate_lr: 1e-2, tasks: [perplexity]}
  ring: {model.torus.depth: 4}
  ring_window: {model.torus.depth: 4, model.torus.window_size: 63} # 64 keys, like the others
  ring_gated: {model.torus.depth: 4, model.torus.gate: true} # starts as the base model
  sink_window: {model.attention: tam.SinkWindow}
  linear_window: {model.attention: tam.LinearWindow}
  window: {model.attention: tam.SinkWindow, model.attention.sinks: 0}
  interleaved_heads: {model.attention: tam.InterleavedHeads}
contrasts:
  Stacked rings at an equal rate: [ring, same_rate]
  Rings in a window at an equal rate: [ring_window, same_rate]
  A window at an equal rate: [window, same_rate]
  Linear attention at an equal rate: [linear_window, same_rate]
  Sinks at an equal rate: [sink_window, same_rate]
  The linear part: [linear_window, window]
  The sinks: [sink_window, window]
  The linear part beside sinks: [linear_window, sink_window]
  Stacked rings in a window: [ring_window, window]
  Stacked rings beside interleaved heads: [ring, interleaved_heads]
  Gated rings beside interleaved heads: [ring_gated, interleaved_heads]
