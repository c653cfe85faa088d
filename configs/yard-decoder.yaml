# Refits the decoder of a run of yard-drift.yaml.
experiment: decoder
batches: 24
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
      exact_depth_share: 0.6
      push_share: 0.1
      kidnap_share: 0.0
    validation: {noise: 4, depth_noise: 0.01}
    validation_worlds: 8

optimizer:
  lr: 0.003

trainer:
  max_steps: 3000
  validations: 1
