# Refits the decoder of a run of yard-drift.yaml, or with --memory.start_from of yard-surface.yaml.
experiment: decoder
batches: 20
views: 128

memory:
  start_from: runs/yard-drift

data:
  yard:
    world: yard
    batch_size: 12
    questions: 160
    earliest: 0.55
    ranges:
      frames: 400
      steps_per_lap: [55, 330]
      exact_odometry_share: 0.15
      depth_noise: [0.004, 0.014]
      exact_depth_share: 0.5
      push_share: 0.1
      kidnap_share: 0.0
    validation: {noise: 4, depth_noise: 0.01}
    validation_worlds: 8

optimizer:
  lr: 0.003

trainer:
  max_steps: 2500
  validations: 1
