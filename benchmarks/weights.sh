#!/usr/bin/env bash
# Trains the shipped memories and the time-indexed rivals into runs/. The rivals want a GPU.
#   bash benchmarks/weights.sh RECORDINGS STEADY_RECORDINGS MEMORY_MAZE_FOLDER
# `vin record memory-maze --split training --episodes 6 --out FOLDER` makes the last folder.
set -euo pipefail
real=${1:?give real RGB-D recordings, as a folder or a list; docs/results.md names those of learned-rgbd}
steady=${2:?give those of them whose frames lie close together and have good poses}
maze=${3:?give a folder of Memory Maze training episodes}
runs=$(mkdir -p runs && mktemp -d runs/weights-XXXX)

train() { vin train --out "$runs" --exam false --config "$@"; }
save() {
    python -c 'import json, sys; from vin.memory import load_memory, save_memory
save_memory(load_memory(sys.argv[1], **json.loads(sys.argv[3])), sys.argv[2])' "$runs/$1" "$runs/$2.pt" "$3"
}

train yard
train yard-drift --memory.start_from "$runs/yard"
train yard-decoder --memory.start_from "$runs/yard-drift"
train yard-surface --memory.start_from "$runs/yard-decoder"
train yard-long --memory.start_from "$runs/yard-surface"
tracking='{"trust_poses": false, "chunk": 6, "closure_overlap": 0.8, "momentum": true}'
save yard-long learned-yard "$tracking"

train yard-drift --name aligned --memory.start_from "$runs/yard" \
    --memory.init_args.constant_heads '[match, edge, write, erase]'
train yard-decoder --name aligned-decoder --memory.start_from "$runs/aligned"
train yard-long --name aligned-long --memory.start_from "$runs/aligned-decoder"
# The match constants of both shipped memories were then raised, by 0.5 and 0.35: the best of a few on validation yards.
save aligned-long map-aligned "$tracking"

train laser
train laser-decoder --memory.start_from "$runs/laser" --data.coarse.batch_size 4 --data.fine.batch_size 2
train laser-blender --memory.start_from "$runs/laser-decoder"
train laser-match --memory.start_from "$runs/laser-blender"
save laser-match learned-laser \
    '{"trust_poses": false, "chunk": 4, "commit_motion": 0.6, "closure_overlap": 0.6, "keyframe_spacing": 3}'

sources=(--data.memory_maze.path "$maze" --data.real.path "$real")
train rgbd "${sources[@]}" --data.recall.path "$steady" --data.recall_no_depth.path "$steady"
cp "$runs/rgbd/weights.pt" "$runs/learned-rgbd.pt"

for rival in gru transformer keyframe-attention; do
    train "$rival" "${sources[@]}"
    save "$rival" "$rival" '{}'
done
echo "The weights are in $runs"
