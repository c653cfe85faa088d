# A transformer over the latest frames, on the data and budget of keyframe-attention.yaml.
base: keyframe-attention

memory:
  class_path: vin.memory.time_indexed.WindowedTransformer
  init_args:
    window: 64
    decoder_widths: [32, 64, 96, 128]
