# Gives a run of yard-decoder.yaml a head that mends noisy depth, and trains that alone.
experiment: surface

memory:
  start_from: runs/yard-decoder

data:
  yard:
    world: yard
    batch_size: 12
    questions: 1
    ranges:
      frames: 8
      steps_per_lap: [8, 12]  # so that no two frames are alike
      depth_noise: [0.001, 0.016]
      exact_depth_share: 0.05
    validation: {depth_noise: 0.01}

optimizer:
  lr: 0.004
  weight_decay: 0.01

trainer:
  max_steps: 4000
  validations: 1
