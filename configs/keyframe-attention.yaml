# Attention over keyframes retrieved by field-of-view overlap, on the data and budget of rgbd-rival.yaml.
base: rgbd-rival

memory:
  class_path: vin.memory.time_indexed.KeyframeAttention
  init_args:
    retrieved: 8
    decoder_widths: [32, 64, 96, 128]
