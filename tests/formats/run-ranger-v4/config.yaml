experiment: decoder
name: ranger
out: runs
seed: 0
resume: null
exam: false
trainer:
  max_steps: 2
  max_minutes: null
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: auto
  validations: 0
  checkpoint_seconds: 30.0
  log_every_n_steps: 10
  enable_progress_bar: true
optimizer:
  lr: 0.003
  weight_decay: 0.0
  warmup: 0.03
  final: 0.01
  clip: 1.0
  rates: {}
memory:
  class_path: null
  init_args: {}
  start_from: start.pt
loss:
  revisit_weight: 10.0
  depth_weight: null
  uncertainty_weight: 0.05
  pose_weight: 0.0
  auxiliary: {}
  truncate: 512
data:
  plans:
    batch_size: 1
    questions: 3
    ranges:
      beams: 24
      frames: 10
    validation_worlds: 0
    world: floor-plan
workers: 0
rivals: []
batches: 1
views: 8
sharpener_widths: []
retoucher_widths: []
ranger_width: 4
