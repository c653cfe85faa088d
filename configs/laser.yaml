# The memory for laser scans, on generated floor plans. It ships as learned-laser.
experiment: revisit

memory:
  class_path: vin.memory.LearnedMemory
  encoder_from: learned-laser  # so that stored states stay readable
  init_args:
    features: 1
    samples: 2
    decoder_widths: [32, 48]
    blender_widths: [24, 32]
    points: 4096
    matches: 384
    keyframe_spacing: 3
    chunk: 4
    commit_motion: 0.6

# Until the match head's stage, the poses are trusted and as good as a SLAM system's.
warm_up:
  cells:  # what the cells store and how they are splatted
    kind: walks
    steps: 150
    parts: [encoder.*, writer.*, reader.fused.*]
    init_args: &cells {trust_poses: true, chunk: 8, keyframe_spacing: 32, blender_widths: []}
    data:
      coarse:
        batch_size: 2
        questions: 32
        ranges: {frames: 65, step: [0.5, 1.0], pose_error: [0, 0.025], exact_odometry_share: 1.0}
    optimizer: {lr: 0.04, rates: &networks {"*bias": 0.2, "*.net.out.*": 0.3}}
  decoder:
    steps: 3000
    batches: 32
    views: 32
    init_args: *cells
    data: &mapped
      coarse:
        batch_size: 4
        questions: 60
        ranges: {frames: 200, step: [0.3, 1.0], pose_error: [0, 0.03], exact_odometry_share: 1.0}
      fine:
        batch_size: 3
        questions: 60
        ranges: {frames: 520, pose_error: [0.005, 0.035], exact_odometry_share: 1.0}
    optimizer: {lr: 0.035, weight_decay: 0.02, rates: *networks}
  ranges:
    steps: 6000
    batches: 20
    views: 48
    columns: 32
    init_args: {chunk: 8, keyframe_spacing: 8}
    data: *mapped
    optimizer: {lr: 0.02, weight_decay: 0.02, rates: {"*.each.*": 0.15, "*.overall.*": 0.15, "*bias": 0.2}}
  match:
    steps: 2000
    batches: 14
    views: 64
    data:
      coarse: {batch_size: 4, questions: 1, ranges: {frames: 160, exact_odometry_share: 1.0}}
      fine: {batch_size: 4, questions: 1, ranges: {frames: 300, exact_odometry_share: 1.0}}
    optimizer: {muon: false, lr: 0.02, rates: {}}

data:
  coarse:
    world: floor-plan
    batch_size: 3
    questions: 12
    earliest: 0.5
    ranges: {frames: 97, beams: 180, step: [0.2, 0.6], clutter: [3, 10], chairs: [0, 16]}
    validation_worlds: 0
  fine:
    world: floor-plan
    batch_size: 2
    questions: 12
    earliest: 0.5
    ranges: {frames: 97, beams: 360, step: [0.07, 0.25], clutter: [3, 10], chairs: [0, 16]}
    validation: {beams: 360, step: [0.3, 0.6]}
    validation_worlds: 2

optimizer:
  muon: true
  lr: 0.0005
  rates: {"tracker.log_walk": 200, "tracker.*": 4, "writer.*": 10, "closer.*": 0.4, "*bias": 0.2, "*.out.*": 0.3}

trainer:
  max_steps: 40
  validations: 1
