"""A differentiable memory for world models, indexed by place."""

__version__ = "0.4.0"
