experiment: revisit
name: pictures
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
    reader.sharpener.*: 2.0
memory:
  class_path: vin.memory.LearnedMemory
  init_args:
    cell_size: 0.1
    chunk: 4
    decoder_widths:
    - 4
    even_exposure: true
    plain_share: 0.5
    retoucher_widths:
    - 4
    sharpener_widths:
    - 4
    temper: true
    track_colour: true
    trust_poses: true
  start_from: null
loss:
  revisit_weight: 10.0
  depth_weight: null
  uncertainty_weight: 0.05
  pose_weight: 0.0
  auxiliary: {}
  truncate: 512
data:
  rooms:
    batch_size: 1
    questions: 3
    ranges:
      frames: 10
      height: 8
      width: 12
    validation_worlds: 0
    world: rooms
workers: 0
rivals: []
