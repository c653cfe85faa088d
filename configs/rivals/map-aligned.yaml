# The rival map-aligned: the recipe of yard-full.yaml, with trained constants in place of the heads that localise, write
# and erase, and with no head that mends depth. It keeps more keyframes.
base: yard-full

memory.encoder_from: map-aligned
memory.init_args.constant_heads: [match, edge, write, erase]
memory.init_args.surface_widths: []
memory.init_args.keyframe_spacing: 0.5
warm_up.surface: null
