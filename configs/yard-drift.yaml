# Goes on from yard-surface.yaml under drift, noisy depth, pushes and kidnaps, so that the heads that localise learn too.
experiment: revisit

memory:
  start_from: runs/yard-surface
  init_args:
    trust_poses: false
    chunk: 6

data:
  yard:
    world: yard
    batch_size: 4
    questions: 32
    earliest: 0.7
    ranges:
      frames: 241
      steps_per_lap: [110, 200]
      noise: [0, 8]
      exact_odometry_share: 0.1
      depth_noise: [0.003, 0.015]
      exact_depth_share: 0.2
      push_share: 0.3
      kidnap_share: 0.03
    validation: {noise: 4, depth_noise: 0.01}
    validation_worlds: 8

loss:
  pose_weight: 0.5

optimizer:
  lr: 0.008
  rates: {"reader.*": 0.05, "surface.*": 0.005, "encoder.*": 0, "place_encoder.*": 0}
  clip: 0.2

trainer:
  max_steps: 110
