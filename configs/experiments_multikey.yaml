title: Multi-key lookup
description: >
  Two layers of width 32 with 4 heads, trained from scratch for 600 steps.
  A sequence gives the values of 8 keys out of 16, and then asks for them.
  The control is depth 1 with as many parameters as depth_4. The runs named longer get more steps,
  so that they do as many multiplications as depth_4.
caveat: The models are tiny, and the task and the learning rate were chosen at depth 1.
base: lookup.yaml
seeds: [0, 1, 2]
set:
  data.kind: multikey
  data.vocab_size: 288
  data.seq_len: 39
  model.steps: 600
tasks:
  multikey: {task: synthetic, kind: multikey, sequences: 1024}
experiments:
  control: {model.control: true}
  depth_2: {model.torus.depth: 2}
  depth_4: {}
  depth_4_gated: {model.torus.gate: true}
  # For each token: layers × (12 d² + depth × seq_len × d) + vocab_size × d, with d the width.
  control_longer: {model.control: true, model.steps: 724}
  depth_2_longer: {model.torus.depth: 2, model.steps: 677}
contrasts:
  Depth 2 at equal parameters: [depth_2, control]
  Depth 4 at equal parameters: [depth_4, control]
  Depth 2 at equal arithmetic: [depth_2_longer, control_longer]
  Depth 4 at equal arithmetic: [depth_4, control_longer]
