#!/usr/bin/env bash
# Examines the shipped weights, and writes the tables and figures of docs/results.md and the README.
#   bash benchmarks/results.sh [OUT [PART...]]
# Each part makes one table or figure, and all of them take about two hours of one core.
# ROWS chooses among "learned aligned rivals controls": the shipped memories, map-aligned, the hand-written rivals, and
# untrained or emptied memories. What OUT already holds is used, so new weights need only ROWS=learned.
# VIN_DATA names the folder of recordings, and MEMORY_MAZE one of episodes. What needs either is skipped without it.
set -euo pipefail
all=(recall revisit tracking second_visit stand_ins drift_figure yard ablations walk laser mazes open3d streams)
here=$(dirname "$0") out=${1:-results} parts=("${@:2}")
((${#parts[@]})) || parts=("${all[@]}")
trusting=learned-rgbd:trust_poses=true

wants() { [[ " ${ROWS:-learned aligned rivals controls} " == *" $1 "* ]]; }

has() { [[ -n ${!1:-} ]] || { echo "Skipping what needs $1" >&2 && false; }; }

# rows GROUP KIND NAME MEMORIES OPTION...: one group of an exam's rows.
rows() {
    local memories options=("${@:5}")
    read -ra memories <<<"$4"
    wants "$1" && ((${#memories[@]})) || return 0
    [[ $1 == controls ]] || options+=(--no_controls)
    vin eval "$2" --out "$out/$3/$1" --memory "${memories[@]}" "${options[@]}"
}

# exam KIND NAME LEARNED RIVALS OPTION...
exam() {
    rows learned "$1" "$2" "$3" "${@:5}"
    rows rivals "$1" "$2" "$4" "${@:5}"
}

# controls KIND NAME MEMORY OPTION...
controls() { rows controls "$@"; }

# kitchen exam|controls KIND NAME ...: the same on both visits.
kitchen() {
    local visit
    for visit in first second; do
        "$1" "$2" "$3-$visit" "${@:4}" --data "$VIN_DATA/arkit_kitchen/${visit}_visit.npz" --questions 16 --no_rivals
    done
}

recall() {
    has VIN_DATA || return 0
    kitchen exam recall recall "$trusting $trusting,capacity=176 $trusting,capacity=80" \
        "warp warp:share=0.5 warp:share=0.25"
    kitchen controls recall recall "$trusting"
    kitchen exam recall no-depth learned-rgbd sweep --no_depth
}

revisit() {
    has VIN_DATA || return 0
    kitchen exam revisit revisit "$trusting" "warp map:blur=1,blend=0.2"
    kitchen controls revisit revisit "$trusting"
}

tracking() {
    has VIN_DATA || return 0
    local walk
    kitchen exam recall drifting learned-rgbd warp --noise 0 2
    kitchen exam recall tilting learned-rgbd "" --noise 2 --tilt_noise 0.004
    kitchen exam recall no-odometry learned-rgbd track --odometry none
    for walk in fr1_xyz fr1_rpy; do
        exam recall "$walk" learned-rgbd track --data "$VIN_DATA/tum_episodes/$walk.npz" \
            --odometry none --questions 2 --no_lpips --no_rivals
    done
}

second_visit() {
    has VIN_DATA || return 0
    local visits=(--data "$VIN_DATA"/arkit_kitchen/{first,second}_visit.npz)
    exam second-visit second-visit learned-rgbd "" "${visits[@]}" --other "$VIN_DATA/hololens/walk.npz"
    controls second-visit second-visit learned-rgbd "${visits[@]}"
}

stand_ins() {
    wants learned || return 0
    python "$here/stand_ins.py" --out "$out/stand-ins"
    python "$here/read_stand_ins.py" --out "$out/read-stand-ins"
}

drift_figure() {
    has VIN_DATA && wants learned || return 0
    vin eval recall --out "$out/drift-figure" --memory warp learned-rgbd --data "$VIN_DATA/hololens/walk.npz" \
        --noise 2 --questions 5 --no_controls --no_lpips --save_answers
    python "$here/drift_figure.py" "$out/drift-figure"
}

# The walks that the ablations share with the yard's table.
noisy_depth=(--noise 4 --depth_noise 0.01)
push=(--scene push --laps 3 --noise 1)
kidnap=(--scene kidnap --laps 3 --noise 1)

# in_yards NAME OPTION...
in_yards() {
    exam revisit "$1" learned-yard "map-closure map" "${@:2}"
    rows aligned revisit "$1" map-aligned "${@:2}"
}

yard() {
    in_yards yard --noise 0 1 4 8
    in_yards noisy-depth "${noisy_depth[@]}"
    in_yards quick --steps_per_lap 60
    in_yards twins --scene twins --noise 4 --steps_per_lap 480
    in_yards push "${push[@]}"
    in_yards kidnap "${kidnap[@]}"
    controls revisit yard learned-yard --worlds 16
}

ablations() {
    wants learned || return 0
    local without=learned-yard:
    python "$here/constant_heads.py" "$out/heads"
    exam revisit push-ablated "${without}erase=false" "" "${push[@]}"
    exam revisit kidnap-ablated "${without}recognise=false ${without}gauge_start=false" "" "${kidnap[@]}"
    vin eval revisit --out "$out/noisy-depth-ablated/learned" --no_controls "${noisy_depth[@]}" \
        --memory "$without"{pose_graph,momentum,follow_curves}=false "$out"/heads/{surface,match}.pt
}

walk() {
    wants learned || return 0
    vin eval walk --out "$out/walk" --memory learned-yard --noise 4
}

laser() {
    has VIN_DATA || return 0
    local both=(learned-laser "occupancy keyframes map") log
    for log in intel fr079; do
        exam revisit "raw-$log" "${both[@]}" --data "$VIN_DATA/carmen_$log"
        exam revisit "corrected-$log" "${both[@]}" --data "$VIN_DATA/carmen_$log" --noise 0
    done
    controls revisit corrected-intel learned-laser --data "$VIN_DATA/carmen_intel" --noise 0
}

mazes() {
    local maze=(--world maze --worlds 8 --no_lpips --no_rivals)
    exam revisit maze learned-rgbd warp "${maze[@]}"
    exam revisit monocular learned-rgbd warp "${maze[@]}" --monocular --noise 0 2
    has MEMORY_MAZE || return 0
    exam revisit memory-maze learned-rgbd warp --data "$MEMORY_MAZE" --no_lpips --no_rivals
}

open3d() {
    has VIN_DATA && wants learned || return 0
    python "$here/open3d_peer.py" --data "$VIN_DATA/arkit_kitchen/first_visit.npz" --out "$out/open3d"
    python "$here/open3d_peer.py" --at_once 1 --parts trusted read tracked --out "$out/open3d-large"
}

streams() {
    wants learned || return 0
    OMP_NUM_THREADS=1 python "$here/memory.py" --parts stream read --cpu_time --out "$out/streams" \
        --strips learned-yard --scans learned-laser --pictures "$trusting"
    python "$here/launches.py" --out "$out/launches"
}

for part in "${parts[@]}"; do
    [[ " ${all[*]} " == *" $part "* ]] || { echo "$part is no part; they are: ${all[*]}" >&2 && exit 2; }
done
trap 'python "$here/tables.py" "$out"' EXIT # so that a part that fails loses none of the others
for part in "${parts[@]}"; do
    "$part"
done
