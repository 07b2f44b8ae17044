# The torus beside three published attentions. For one GPU; rivals_phi-1_5.yaml is its CPU twin.
title: The torus and its rivals in Phi-2
description: >
  Each arm converts the first 16 of 32 layers, and trains adapters of rank 8 on OpenWebText: 1,200
  steps of attention transfer, through which those that start as the base model idle, and then 1,200
  steps of distillation and language-model loss in equal parts. A step has 16,384 tokens, in texts of
  2,048, and a window 64. Each arm's rates are the best of 3 in transfer with 4 after it, in trials
  of a twelfth of the steps.
base: phi2_layer0.yaml
seeds: [0, 1, 2]
set:
  model.layers: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]
  model.lora.rank: 8
  model.transfer_steps: 1200
  model.lm_steps: 1200
  model.distillation: 0.5 # under distillation alone, the control could not move
  model.gradient_checkpointing: true
  data.batch_size: 1
  trainer.accumulate_grad_batches: 8
  trainer.callbacks: []
tune:
  candidates: # the projections' rate and the attention's own, in transfer and then after it
    - t1: {model.transfer_lr: 2.5e-4, model.own_transfer_lr: 2.5e-3}
      t2: {model.transfer_lr: 1e-3, model.own_transfer_lr: 1e-2}
      t3: {model.transfer_lr: 4e-3, model.own_transfer_lr: 4e-2}
    - low: {model.lm_lr: 5e-5, model.gate_lr: 1e-3}
      middle: {model.lm_lr: 2e-4, model.gate_lr: 4e-3}
      high: {model.lm_lr: 8e-4, model.gate_lr: 1.6e-2}
      slow_own: {model.lm_lr: 2e-4, model.gate_lr: 1e-4}
  set: {model.transfer_steps: 100, model.lm_steps: 100}
tasks:
  perplexity: {dataset: wikitext, max_length: 2048, stride: 2048}
  mmlu: {}
  cma:
    occupation:
      [nurse, engineer, receptionist, plumber, librarian, mechanic, teacher, pilot, secretary,
       carpenter, dancer, surgeon]
    heads: false
  qa: {lengths: [2048], documents: 16, questions: 40, far: 128}
  speed: {length: 2016, new_tokens: 32}
experiments:
  untouched: {train: false}
  control: {model.control: true}
  same_rate: # the control again. Give it the rates that the other arms choose after transfer
    {model.control: true, tune: false, model.lm_lr: 2e-4, model.gate_lr: 4e-3, tasks: [perplexity]}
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
