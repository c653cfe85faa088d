# Goes on with the decoder of a run of yard-surface.yaml, on walks long enough that even the cells at an outline are
# well seen. The result ships as learned-yard.
experiment: decoder
batches: 16
views: 128

memory:
  start_from: runs/yard-surface
  init_args:
    trust_poses: true
    follow_curves: true
    chunk: 12

data:
  short:
    world: yard
    batch_size: 12
    questions: 140
    earliest: 0.55
    ranges:
      frames: 400
      steps_per_lap: [55, 330]
      exact_odometry_share: 1.0
      exact_depth_share: 0.5
      push_share: 0.1
      kidnap_share: 0.0
    validation_worlds: 0
  long:
    world: yard
    batch_size: 6
    questions: 160
    earliest: 0.4
    ranges:
      frames: 2400
      steps_per_lap: [130, 330]
      exact_odometry_share: 1.0
      exact_depth_share: 0.5
      push_share: 0.0
      kidnap_share: 0.0
    validation: {laps: 10, depth_noise: 0.01}
    validation_worlds: 4

optimizer:
  lr: 0.0007

trainer:
  max_steps: 1500
  validations: 1
