# A memory for the latents of one encoder. examples/encode_recording.py makes the recordings:
#   vin train --config latents --data.recordings.path FOLDER
experiment: revisit

memory:
  class_path: vin.memory.LearnedMemory  # its channels follow the recordings
  init_args:
    trust_poses: true
    views: 10  # each keyframe samples a surface at another phase of the latents' grid, so more and closer ones help
    keyframe_spacing: 0.125

loss:
  revisit_weight: 1.0
  uncertainty_weight: 0.01

warm_up:
  latents:
    steps: 1000
    batches: 80
    views: 4

data:
  recordings:  # back along the way out, between its frames
    path: null  # a recording, a folder of many, or a list of either
    batch_size: 1
    questions: 10
    earliest: 0.5
    lookahead: [2, 5]
    frames: 32
    stride: [2, 5]
    out_and_back: 1.0
    validation_share: 0
    validation_recordings: 0
    augment: {exact_odometry_share: 1.0, depth_noise: [0, 0]}

optimizer:
  muon: true
  lr: 0.01
  weight_decay: 0.1
  rates: {"*.correct.*": 0.2, "*.each.*": 0.15, "*.overall.*": 0.15, "*bias": 0.3}

trainer:
  max_steps: 0
  validations: 0
