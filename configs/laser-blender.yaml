# Gives a run of laser-decoder.yaml a blender, and trains that alone. Its walks are longer, so that the tallies are as
# full as in use.
experiment: decoder
blender_widths: [24, 32]
batches: 24
views: 48
columns: 32

memory:
  start_from: runs/laser-decoder
  init_args:
    trust_poses: true
    chunk: 8
    keyframe_spacing: 8

data:
  coarse:
    world: floor-plan
    batch_size: 4
    questions: 40
    earliest: 0.5
    ranges:
      frames: 200
      beams: 180
      step: [0.3, 1.0]
      clutter: [3, 10]
      chairs: [0, 16]
      pose_error: [0, 0.03]
      exact_odometry_share: 1.0
    validation_worlds: 0
  fine:
    world: floor-plan
    batch_size: 3
    questions: 40
    earliest: 0.5
    ranges:
      frames: 520
      beams: 360
      step: [0.07, 0.25]
      clutter: [3, 10]
      chairs: [0, 16]
      pose_error: [0.005, 0.035]
      exact_odometry_share: 1.0
    validation: {beams: 360, step: [0.3, 0.6], exact_odometry_share: 1.0}
    validation_worlds: 2

optimizer:
  lr: 0.008
  weight_decay: 0.02

trainer:
  max_steps: 6000
  validations: 1
