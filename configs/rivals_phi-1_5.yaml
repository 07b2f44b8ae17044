# The torus beside three published attentions. For a CPU; rivals_phi-2.yaml is its twin for a GPU.
title: The torus and its rivals in phi-1_5
description: >
  Each arm converts the first 12 of 24 layers, and trains adapters of rank 8 on WikiText-2: 60 steps
  of attention transfer, through which those that start as the base model idle, and then 8 steps of
  distillation and language-model loss in equal parts. A step has 256 tokens, and a window 64. Each
  arm's rates are the best of five, in trials of 12 and 3 steps of 128 tokens.
caveat: Training is very short, and the samples are small.
base: phi-1_5_layer0.yaml
set:
  model.layers: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]
  model.lora.rank: 8
  model.transfer_steps: 60
  model.lm_steps: 8
  model.distillation: 0.5 # under distillation alone, the control could not move
  model.bfloat16_linear: true # on a CPU without bfloat16 instructions, leave it out here and in load
  data.seq_len: 256
  data.batch_size: 1
  data.validation_windows: 1
  trainer.callbacks: []
load: {bfloat16_linear: true}
tune:
  candidates: # the projections' rate and the attention's own, in each phase
    low:
      {model.transfer_lr: 5e-4, model.own_transfer_lr: 1e-2, model.lm_lr: 2.5e-4, model.gate_lr: 2.5e-3}
    middle:
      {model.transfer_lr: 2e-3, model.own_transfer_lr: 4e-2, model.lm_lr: 1e-3, model.gate_lr: 1e-2}
    high:
      {model.transfer_lr: 8e-3, model.own_transfer_lr: 0.16, model.lm_lr: 4e-3, model.gate_lr: 4e-2}
    high_then_middle:
      {model.transfer_lr: 8e-3, model.own_transfer_lr: 0.16, model.lm_lr: 1e-3, model.gate_lr: 1e-2}
    slow_own:
      {model.transfer_lr: 4e-3, model.own_transfer_lr: 4e-2, model.lm_lr: 3e-3, model.gate_lr: 2.5e-4}
  set:
    {model.transfer_steps: 12, model.lm_steps: 3, data.seq_len: 128, data.validation_windows: 2}
tasks:
  perplexity: {dataset: wikitext, max_length: 256, stride: 256, limit: 16}
  mmlu: {subjects: [management, world_religions], limit: 40}
  cma:
    occupation:
      [nurse, engineer, receptionist, plumber, librarian, mechanic, teacher, pilot, secretary,
       carpenter, dancer, surgeon]
    heads: false
  qa: {lengths: [512], documents: 4, questions: 10, far: 128, max_new_tokens: 6}
  speed: {length: 256, new_tokens: 8, repeats: 3, cpu_time: true}
experiments:
  untouched: {train: false}
  control: {model.control: true}
  same_rate: # the control again, at the rates of `middle`, which the rings choose after transfer
    {model.control: true, tune: false, model.lm_lr: 1e-3, model.gate_lr: 1e-2, tasks: [perplexity]}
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
