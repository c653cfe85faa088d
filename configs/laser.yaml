# The memory for laser scans, on generated floor plans whose poses are as good as a SLAM system's.
experiment: revisit

memory:
  class_path: vin.memory.LearnedMemory
  init_args:
    features: 1
    samples: 2
    decoder_widths: [32, 48]
    matches: 384
    trust_poses: true

data:
  coarse:
    world: floor-plan
    batch_size: 2
    questions: 48
    earliest: 0.5
    ranges:
      frames: 129
      beams: 180
      step: [0.25, 1.0]
      clutter: [3, 10]
      chairs: [0, 10]
      pose_error: [0, 0.025]
      exact_odometry_share: 1.0
    validation_worlds: 0
  fine:
    world: floor-plan
    batch_size: 1
    questions: 48
    earliest: 0.5
    ranges:
      frames: 257
      beams: 360
      step: [0.08, 0.3]
      clutter: [3, 10]
      chairs: [0, 10]
      pose_error: [0, 0.035]
      exact_odometry_share: 1.0
    validation: {beams: 360, step: [0.3, 0.6], exact_odometry_share: 1.0}

optimizer:
  lr: 0.008

trainer:
  max_steps: 500
