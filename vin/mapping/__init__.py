"""Run a memory over a recording, and take its map and its path away in the field's formats."""
