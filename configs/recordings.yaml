# A memory for your own recordings, in RGB or latents:
#   vin train --config recordings --data.recordings.path FOLDER
# To start from shipped weights, add --memory.start_from learned-rgbd.
experiment: revisit

memory:
  class_path: vin.memory.LearnedMemory  # its channels and appearance follow the recordings
  init_args:
    trust_poses: true  # false if the recordings' poses drift

data:
  recordings:
    path: null  # a recording, a folder of many, or a list of either
    read: {}  # intrinsics: [fx, fy, cx, cy], depth_scale, up, ...
    batch_size: 1
    frames: 12
    questions: 6
    size: [64, 48]

# Short and gentle, since a network soon learns a few recordings by heart. With many, raise the steps and the rate.
optimizer:
  lr: 0.0005
  weight_decay: 0.01

trainer:
  max_steps: 150
