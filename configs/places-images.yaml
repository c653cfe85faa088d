# The image encoder, shipped as learned-places-images after training on Nordland.
# Give the folders: --images.reference summer --images.query winter
# With the backbone extra, add: --images.backbone facebook/dinov2-small
experiment: places
batch: 32
images:
  share: 0.6
  cell: 2
  wide: true
trainer:
  max_steps: 2800
  validations: 1
optimizer:
  lr: 0.02
  weight_decay: 0.05
  warmup: 0.05
