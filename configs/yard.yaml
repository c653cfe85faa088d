# The memory for strips of labels, on generated yards, in a few minutes. `make train` runs it.
experiment: revisit

memory:
  class_path: vin.memory.LearnedMemory
  encoder_from: learned-yard  # 40 numbers that code the labels in every stored state; null learns them anew
  init_args:
    cell_size: 0.06
    features: 4
    samples: 3
    decoder_widths: [48, 48]
    surface_widths: [32, 48, 48, 64]
    matches: 256
    keyframe_spacing: 32  # with no blender, keyframes serve only to recognise a place
    chunk: 6
    momentum: true
    follow_curves: true

warm_up:
  surface:
    steps: 800
    data:
      yard:
        batch_size: 12
        questions: 1
        ranges: {frames: 8, steps_per_lap: [8, 12], depth_noise: [0.001, 0.016], exact_depth_share: 0.05}
    optimizer: {lr: 0.06, weight_decay: 0.01, rates: &networks {"*bias": 0.2, "*.net.out.*": 0.3}}
  cells:  # what the cells store and how they are splatted
    kind: walks
    steps: 50
    parts: [encoder.*, writer.*, reader.*]
    init_args: {trust_poses: true, chunk: 12}
    data:
      yard:
        batch_size: 2
        questions: 64
        ranges: {frames: 72, steps_per_lap: [40, 64], exact_odometry_share: 1.0, exact_depth_share: 0.75}
    optimizer: {lr: 0.04, rates: *networks}
  decoder:
    steps: 1500
    batches: 10
    views: 96
    init_args: {chunk: 12}
    data:
      yard:
        share: 3
        batch_size: 12
        questions: 160
        earliest: 0.55
        ranges: {frames: 400, steps_per_lap: [55, 330], exact_depth_share: 0.55, push_share: 0.1}
      long:  # after many laps, even the cells at an outline are well seen
        world: yard
        batch_size: 6
        questions: 240
        earliest: 0.4
        ranges: {frames: 1200, steps_per_lap: [100, 250], push_share: 0, kidnap_share: 0}
    optimizer: {lr: 0.04, weight_decay: 0.02, rates: *networks}
  odometry:  # the first guess at its noise matters most at the start of a walk, and with noisy depth
    kind: walks
    steps: 24
    parts: [tracker.log_walk]
    loss: {pose_weight: 10}
    data:
      yard:
        batch_size: 10
        questions: 2
        ranges: {frames: 31, steps_per_lap: [100, 400], noise: [1, 10], exact_odometry_share: 0, exact_depth_share: 0.1}
    optimizer: {lr: 0.3, final: 0.1, rates: {}}

data:
  yard:
    world: yard
    batch_size: 4
    questions: 32
    earliest: 0.6
    ranges:
      frames: 133
      steps_per_lap: [70, 110]
      exact_odometry_share: 0.1
      exact_depth_share: 0.3
      push_share: 0.15
      kidnap_share: 0
    validation: {noise: 8}
    validation_worlds: 2

rivals: [map]

optimizer:
  muon: true
  lr: 0.0005
  rates: {"tracker.*": 10, "writer.*": 10, "closer.*": 0.4, "*bias": 0.2, "*.net.out.*": 0.3}

trainer:
  max_steps: 8
  validations: 1
