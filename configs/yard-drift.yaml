# Goes on from yard.yaml under drift, noisy depth, pushes and kidnaps, so that the heads that localise learn too.
#   vin train --config yard-drift --memory.start_from runs/yard
experiment: revisit

memory:
  start_from: runs/yard
  init_args:
    trust_poses: false
    chunk: 6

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
      exact_depth_share: 0.25
      push_share: 0.15
      kidnap_share: 0.03
    validation: {noise: 4, depth_noise: 0.01}
    validation_worlds: 8

loss:
  pose_weight: 0.2

optimizer:
  lr: 0.006
  rates: {"reader.*": 0.2, "encoder.*": 0.1}
  clip: 0.2

trainer:
  max_steps: 150
