# The recipe of yard.yaml with four times the training. It ships as learned-yard.
base: yard

warm_up.surface.steps: 3200
warm_up.cells.steps: 160
warm_up.decoder.steps: 6000
warm_up.decoder.batches: 30
warm_up.odometry.steps: 40
trainer.max_steps: 30
