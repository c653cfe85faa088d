# A GRU, on the data and budget of keyframe-attention.yaml.
base: keyframe-attention

memory:
  class_path: vin.memory.time_indexed.GruMemory
  init_args:
    hidden: 1024
    decoder_widths: [32, 64, 96, 128]

optimizer:
  lr: 0.002
  weight_decay: 0.01
  rates: {"gru.*": 0.15, "summary.*": 0.15, "slots.*": 0.15}  # its widest layers saturate at the full rate
