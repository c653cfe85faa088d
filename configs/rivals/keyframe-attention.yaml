# Attention over retrieved frames. The other time-indexed rivals take their data and budget from here.
# To mix in recorded Memory Maze episodes, add --data.memory_maze.path FOLDER; for real ones, --data.real.path.
experiment: revisit

memory:
  class_path: vin.memory.time_indexed.KeyframeAttention
  init_args:
    retrieved: 8
    decoder_widths: [32, 64, 96, 128]

data:
  rooms:
    world: rooms
    share: 3
    batch_size: 4
    questions: 16
    earliest: 0.4
    ranges:
      frames: 96
      step: [0.1, 0.3]  # brisk, so that a short walk returns from afar
      turn_degrees: [12, 25]
      maze_share: 0.4
      hand_held_share: 0.5
      noise: [0, 1]
      exact_odometry_share: 0.8
      monocular_share: 0.0
    validation: {frames: 300, steps_per_lap: 140}
    validation_worlds: 2
  memory_maze:
    path: null
    optional: true
    batch_size: 4
    questions: 16
    earliest: 0.4
    frames: 96
    stride: [1, 3]
    size: [64, 64]
    cache_mb: 1024
    validation_recordings: 2
    augment: {zoom: 1.0, scale: 1.0, colour: 0.3, exact_odometry_share: 1.0, depth_noise: [0, 0]}
  real:
    path: null
    optional: true
    share: 0.5
    batch_size: 4
    questions: 16
    frames: 32
    stride: [1, 3]
    size: [80, 60]
    validation_recordings: 0
    augment: {exact_odometry_share: 1.0}

optimizer:
  lr: 0.002
  weight_decay: 0.01

trainer:
  max_steps: 1500
