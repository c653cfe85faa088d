"""A differentiable memory for world models, indexed by place."""

__version__ = "0.5.0"
