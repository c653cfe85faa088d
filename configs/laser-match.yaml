# Trains the match head of a run of laser-blender.yaml alone. The result ships as learned-laser.
experiment: match
batches: 16
views: 64

memory:
  start_from: runs/laser-blender
  init_args:
    trust_poses: true
    chunk: 4

data:
  coarse:
    world: floor-plan
    batch_size: 4
    questions: 1
    ranges:
      frames: 160
      beams: 180
      step: [0.2, 0.6]
      clutter: [3, 10]
      chairs: [0, 16]
      exact_odometry_share: 1.0
    validation_worlds: 0
  fine:
    world: floor-plan
    batch_size: 4
    questions: 1
    ranges:
      frames: 300
      beams: 360
      step: [0.07, 0.25]
      clutter: [3, 10]
      chairs: [0, 16]
      exact_odometry_share: 1.0
    validation: {beams: 360, step: [0.3, 0.6], exact_odometry_share: 1.0}
    validation_worlds: 2

optimizer:
  lr: 0.02
  weight_decay: 0.0

trainer:
  max_steps: 2000
  validations: 1
