#!/usr/bin/env bash
# Trains each shipped file, and then the time-indexed rivals, which want a GPU. The result of each is its weights.pt.
#   bash benchmarks/weights.sh RECORDINGS STEADY_RECORDINGS MEMORY_MAZE_FOLDER SUMMER_IMAGES WINTER_IMAGES
# `vin record memory-maze --split training --first 1 --episodes 8 --out FOLDER` makes the third.
set -euo pipefail
real=${1:?give real RGB-D recordings, as a folder or a list; docs/results.md names those of learned-rgbd}
steady=${2:?give those of them whose frames lie close together and have good poses}
maze=${3:?give a folder of Memory Maze training episodes}
summer=${4:?give the images of one traversal of a route}
winter=${5:?give those of another}
runs=$(mkdir -p runs && mktemp -d runs/weights-XXXX)
sources=(--data.memory_maze.path "$maze" --data.real.path "$real")

train() { vin train --out "$runs" --exam false --name "$1" --config "${@:2}"; }

train learned-yard yard-full
train learned-laser laser
train learned-rgbd rgbd "${sources[@]}" --data.recall.path "$steady" --data.recall_no_depth.path "$steady"
train learned-places places
train learned-places-images places-images --images.reference "$summer" --images.query "$winter" --images.validation 0
train gauge-encoders gauge
train map-aligned map-aligned

for rival in gru transformer keyframe-attention; do
    train "$rival" "$rival" "${sources[@]}"
done
echo "The runs are in $runs"
