# The memory for strips of labels, on generated yards. It ships as learned-yard, and `make train` runs it.
experiment: revisit

memory:
  class_path: vin.memory.LearnedMemory
  init_args:
    cell_size: 0.06
    features: 4
    samples: 3
    decoder_widths: [48, 48]
    surface_widths: [32, 48, 48, 64]
    matches: 256
    chunk: 6
    momentum: true
    follow_curves: true

warm_up:
  surface:
    steps: 600
    data:
      yard:
        batch_size: 12
        questions: 1
        ranges: {frames: 8, steps_per_lap: [8, 12], depth_noise: [0.001, 0.016], exact_depth_share: 0.05}
    optimizer: {lr: 0.06, weight_decay: 0.01}
  walks:
    steps: 50
    parts: [encoder.*, writer.*, reader.*]
    init_args: {trust_poses: true, chunk: 12}
    data:
      yard:
        batch_size: 2
        questions: 64
        ranges: {frames: 72, steps_per_lap: [40, 64], exact_odometry_share: 1.0, exact_depth_share: 0.75, kidnap_share: 0}
    optimizer: {lr: 0.04, rates: {"encoder.*": 2, "*bias": 0.2, "*.net.out.*": 0.3}}
  decoder:
    steps: 1000
    batches: 8
    views: 96
    init_args: {chunk: 12}
    data:
      yard:
        batch_size: 12
        questions: 160
        earliest: 0.55
        ranges: {frames: 400, steps_per_lap: [55, 330], exact_depth_share: 0.6, kidnap_share: 0}
    optimizer: {lr: 0.04, weight_decay: 0.02}

data:
  yard:
    world: yard
    batch_size: 2
    questions: 32
    earliest: 0.6
    ranges:
      frames: 229
      steps_per_lap: [100, 220]
      exact_odometry_share: 0.15
      exact_depth_share: 0.5
      push_share: 0.15
      kidnap_share: 0.03
    validation: {noise: 8}
    validation_worlds: 4

optimizer:
  muon: true
  lr: 0.001
  rates: {"*bias": 0.2, "*.net.out.*": 0.3}

trainer:
  max_steps: 2
  validations: 1
