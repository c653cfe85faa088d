# Gives a run of rgbd-sharpener.yaml a retoucher, and trains that alone. The result ships as learned-rgbd.
experiment: decoder
retoucher_widths: [32, 32]
batches: 84
views: 8

memory:
  start_from: runs/rgbd-sharpener
  init_args:
    trust_poses: true
    chunk: 16

data:
  rooms:
    world: rooms
    share: 6
    batch_size: 1
    questions: 32
    earliest: 0.45
    ranges:
      frames: 240
      laps: [1.5, 2.2]
      step: [0.1, 0.18]
      turn_degrees: [10, 16]
      fov_degrees: [60, 92]
      maze_share: 0.6
      hand_held_share: 0.3
      pose_error: [0, 0.02]
      exact_odometry_share: 1.0
      exact_depth_share: 0.75
      monocular_share: 0.0
    validation: {frames: 300, steps_per_lap: 140}
    validation_worlds: 2
  memory_maze:
    path: null
    optional: true
    batch_size: 1
    questions: 40
    earliest: 0.4
    frames: 200
    stride: [1, 2]
    size: [64, 64]
    validation_recordings: 0
    augment: {zoom: 1.0, scale: 1.0, colour: 0.3, exact_odometry_share: 1.0, depth_noise: [0, 0]}
  real:
    path: null
    optional: true
    batch_size: 2
    questions: 12
    frames: 32
    stride: [1, 3]
    size: [80, 60]
    validation_recordings: 0
    augment: {exact_odometry_share: 1.0}

optimizer:
  lr: 0.005
  weight_decay: 0.02
  clip: 0.02

trainer:
  max_steps: 6000
  validations: 1
