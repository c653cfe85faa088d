experiment: revisit
name: strips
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
  rates:
    reader.decoder.*: 0.5
    tracker.*: 0.3
memory:
  class_path: vin.memory.LearnedMemory
  init_args:
    cell_size: 0.2
    chunk: 4
    decoder_widths:
    - 4
    follow_curves: true
    matches: 64
    momentum: true
    ranger_width: 0
  start_from: null
loss:
  revisit_weight: 10.0
  depth_weight: null
  uncertainty_weight: 0.05
  pose_weight: 0.0
  auxiliary: {}
  truncate: 512
data:
  yard:
    batch_size: 1
    questions: 3
    ranges:
      frames: 12
      steps_per_lap:
      - 8
      - 10
    validation_worlds: 0
    world: yard
workers: 0
rivals: []
