# The memory for colour, which ships as learned-rgbd. It needs the extra lpips.
# The recordings are optional: give Memory Maze episodes as --data.memory_maze.path, and real ones as --data.real.path,
# --data.recall.path and --data.recall_no_depth.path. benchmarks/weights.sh has the whole command.
experiment: revisit

memory:
  class_path: vin.memory.LearnedMemory
  init_args:
    blender_widths: [16, 48, 96]
    views: 8

loss:
  sharp: true

warm_up:
  match:
    steps: 1000
    batches: 40
    views: 24
    optimizer: {muon: false, lr: 0.02, weight_decay: 0.0, clip: 1.0, rates: {"*": 1}}
    data:
      hand_held: {share: 2, questions: 1, ranges: {frames: 64, pose_error: [0.0, 0.002], monocular_share: 0.0}}
      rooms: {share: 1, questions: 1, ranges: {frames: 64, exact_depth_share: 0.3}}
  places:
    steps: 2200
    batches: 160
    optimizer:
      {muon: true, lr: 0.02, weight_decay: 0.0, clip: 1.0, rates: {"*.log_scale": 2, "*.none_logit": 0.3, "*.correction": 0.02, "*.log_weight": 0.2, "*.threshold": 0.1, "*.mixing": 0.2, "*.salience": 0.1, "*": 1}}
    data:
      hand_held:
        share: 2
        questions: 1
        ranges: {frames: 48, laps: [1.6, 2.4], step: [0.15, 0.35], turn_degrees: [20, 35], maze_share: 0.1, hand_held_share: 0.9, pose_error: [0.002, 0.008], monocular_share: 0.0}
      real: {share: 1.3, questions: 1, frames: 64, stride: [2, 6], augment: {zoom: 1.3}}
      memory_maze: {share: 0.3, questions: 1}
  verifier:
    steps: 300
    batches: 55
    optimizer: {muon: false, lr: 0.01, weight_decay: 1.5, clip: 10.0, rates: {"*": 1}}
    data:
      hand_held:
        share: 1
        questions: 1
        ranges: {frames: 80, laps: [1.8, 2.4], step: [0.1, 0.25], turn_degrees: [12, 25], maze_share: 0.1, hand_held_share: 0.9, pose_error: [0.002, 0.008], exact_odometry_share: 0.4, monocular_share: 0.1}
      real: {share: 1.4, questions: 1, frames: 80, out_and_back: 0.4, augment: {zoom: 1.3, exact_odometry_share: 0.5}}
      memory_maze: {share: 0.2, questions: 1, frames: 80}
  blender:
    steps: 8000
    batches: 280
    views: 8
    aligned: &aligned [hand_held, real, recall, recall_no_depth]
    optimizer:
      lr: 0.008
      rates: &rates {"*.each.*": 0.15, "*.overall.*": 0.15, "*bias": 0.2, "reader.retriever.*": 0.03}
  whole_views:  # new reads, each seen about once, undo what the blender has learned by heart
    kind: blender
    steps: 3200
    batches: 280
    views: 3
    side: 64
    aligned: *aligned
    optimizer: {lr: 0.004, rates: *rates}

data:
  rooms:  # exact poses and depth, with an exposure that wanders
    world: rooms
    share: 3.5
    batch_size: 1
    questions: 24
    earliest: 0.25
    ranges:
      frames: 128
      laps: [1.1, 1.9]
      step: [0.1, 0.25]
      turn_degrees: [10, 20]
      fov_degrees: [60, 92]
      maze_share: 0.7
      hand_held_share: 0.0
      exact_odometry_share: 0.5
      exact_depth_share: 0.75
      monocular_share: 0.0
    validation: {frames: 300, steps_per_lap: 140}
    validation_worlds: 2
  hand_held:  # a real camera's faults
    world: rooms
    share: 1.2
    batch_size: 1
    questions: 20
    earliest: 0.4
    perceptual_weight: 0.5
    ranges:
      frames: 96
      width: 96
      height: 72
      fov_degrees: [45, 75]
      laps: [1.1, 1.5]
      step: [0.08, 0.25]
      turn_degrees: [10, 20]
      maze_share: 0.0
      hand_held_share: 1.0
      pose_error: [0.002, 0.02]
      exact_odometry_share: 0.5
      monocular_share: 0.2
    validation_worlds: 0
  close:  # back along the way out, between its frames
    world: rooms
    share: 1
    batch_size: 2
    questions: 6
    earliest: 0.5
    lookahead: [2, 5]
    window: 24
    perceptual_weight: 1.0
    interleaved: true
    ranges:
      frames: 24
      width: 96
      height: 72
      fov_degrees: [40, 70]
      laps: [0.1, 0.15]
      step: [0.015, 0.08]
      turn_degrees: [1, 5]
      maze_share: 0.0
      hand_held_share: 1.0
      pose_error: [0.0, 0.001]
      depth_reach: [3, 10]
      exact_odometry_share: 1.0
      monocular_share: 0.4
    validation_worlds: 0
  memory_maze:
    path: null
    optional: true
    share: 1.5
    batch_size: 1
    questions: 24
    earliest: 0.4
    frames: 160
    stride: [1, 2]
    out_and_back: 0.0
    size: [64, 64]
    fixed_exposure: true
    validation_share: 0
    validation_recordings: 0
    augment: {reverse: 0.0, zoom: 1.0, scale: 1.0, colour: 0.0, exact_odometry_share: 1.0, depth_noise: [0, 0]}
  real:  # far ahead, at what was seen from elsewhere
    path: null
    optional: true
    share: 1.5
    batch_size: 1
    questions: 20
    earliest: 0.3
    lookahead: [6, 40]
    perceptual_weight: 0.8
    frames: 120
    stride: [1, 4]
    out_and_back: 0.0
    size: [96, 72]
    validation_share: 0
    validation_recordings: 0
    augment: &real {zoom: 1.0, colour: 0.7, exact_odometry_share: 1.0, depth_noise: [0, 0.005]}
  recall: &recall  # as `close`
    path: null
    optional: true
    share: 2.5
    batch_size: 2
    questions: 8
    earliest: 0.5
    lookahead: [2, 5]
    window: 24
    perceptual_weight: 1.5
    frames: 24
    stride: [2, 4]
    out_and_back: 1.0
    size: [96, 72]
    validation_share: 0
    validation_recordings: 0
    augment: *real
  recall_no_depth:
    <<: *recall
    share: 0.5
    no_depth: true

optimizer:
  muon: true
  lr: 0.0003
  weight_decay: 0.02
  clip: 0.1
  rates: {"reader.*": 0.1, "closer.*": 0.1}

trainer:
  max_steps: 24
  validations: 0
