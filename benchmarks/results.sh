#!/usr/bin/env bash
# Remakes the tables of docs/results.md and the README, from the shipped weights.
#   bash benchmarks/results.sh [OUT [PART...]]      parts: video yard ablations pictures recordings speed
# VIN_DATA names the folder of recordings, MEMORY_MAZE one of Memory Maze episodes, and RIVALS the trained
# time-indexed rivals (see weights.sh). What needs one of them is skipped without it. EXTRA goes to every exam.
set -euo pipefail
out=${1:-results}
parts=("${@:2}")
((${#parts[@]})) || parts=(video yard ablations pictures recordings speed)

exam() {
    local name=$1
    shift
    # shellcheck disable=SC2086
    vin eval revisit --out "$out/$name" "$@" ${EXTRA:-}
}

recall() {
    local name=$1
    shift
    # shellcheck disable=SC2086
    vin eval recall --out "$out/$name" "$@" ${EXTRA:-}
}

video() {
    [[ -n ${VIN_DATA:-} ]] || return 0
    local trusting=learned-rgbd:trust_poses=true visit walk
    for visit in first second; do
        walk=(--data "$VIN_DATA/arkit_kitchen/${visit}_visit.npz" --questions 16)
        recall "recall-$visit" --memory "$trusting" "${walk[@]}"
        walk+=(--no_controls)
        recall "smaller-$visit" --memory "$trusting",capacity={176,80} warp:share={0.5,0.25} "${walk[@]}" --no_rivals
        exam "revisit-$visit" --memory "$trusting" map:blur=1,blend=0.2 "${walk[@]}"
        recall "no-depth-$visit" "${walk[@]}" --no_depth
        recall "no-odometry-$visit" "${walk[@]}" --odometry none
        recall "drifting-$visit" "${walk[@]}" --noise 0 2
        recall "tilting-$visit" "${walk[@]}" --noise 2 --tilt_noise 0.004
    done
    for visit in fr1_xyz fr1_rpy; do
        recall "$visit" --data "$VIN_DATA/tum_episodes/$visit.npz" --questions 16 --no_controls --odometry none
    done
    python "$(dirname "$0")/open3d_peer.py" --data "$VIN_DATA/arkit_kitchen/first_visit.npz" --out "$out/open3d"
}

yard() {
    local all=(--memory learned-yard map-aligned map-closure map)
    exam exact "${all[@]}"
    exam drift "${all[@]}" --no_controls --noise 1 4 8
    exam noisy-depth "${all[@]}" --no_controls --noise 4 --depth_noise 0.01
    exam quick "${all[@]}" --no_controls --steps_per_lap 60
    exam slow "${all[@]}" --no_controls --steps_per_lap 960
    exam twins "${all[@]}" --no_controls --scene twins --noise 4 --steps_per_lap 480
    exam push "${all[@]}" --no_controls --scene push --laps 3 --noise 1
    exam kidnap "${all[@]}" --no_controls --scene kidnap --laps 3 --noise 1
    for laps in 2 10; do
        exam "laps-$laps" --memory learned-yard --no_controls --worlds 4 --laps "$laps" --noise 4 --depth_noise 0.01
    done
}

ablations() {
    python "$(dirname "$0")/constant_heads.py" "$out/heads"
    exam no-erasing --memory learned-yard{,:erase=false} --no_controls --scene push --laps 3 --noise 1
    exam no-proposals --memory learned-yard{,:recognise=false,:gauge_start=false} --no_controls \
        --scene kidnap --laps 3 --noise 1
    exam no-graph --memory learned-yard{,:pose_graph=false,:momentum=false,:follow_curves=false} "$out"/heads/{surface,match}.pt \
        --no_controls --noise 4 --depth_noise 0.01
    python "$(dirname "$0")/match_head.py"
}

pictures() {
    # shellcheck disable=SC2206
    local rivals=(map keyframes ${RIVALS:-})
    exam maze --memory learned-rgbd "${rivals[@]}" --no_controls --world maze --worlds 8
    exam maze-controls --memory learned-rgbd --world maze --worlds 2
    exam maze-drift --memory learned-rgbd --no_controls --world maze --worlds 4 --noise 4
    exam monocular --memory learned-rgbd --no_controls --world maze --worlds 4 --monocular
    [[ -z ${MEMORY_MAZE:-} ]] ||
        exam memory-maze --memory learned-rgbd "${rivals[@]}" --no_controls --data "$MEMORY_MAZE"
}

recordings() {
    [[ -n ${VIN_DATA:-} ]] || return 0
    for log in intel fr079; do
        local laser=(--data "$VIN_DATA/carmen_$log")
        exam "$log-raw" --memory learned-laser occupancy "${laser[@]}" --no_controls
        exam "$log-corrected" --memory learned-laser occupancy "${laser[@]}" --noise 0
    done
}

speed() {
    python "$(dirname "$0")/memory.py"
    python "$(dirname "$0")/everything.py"
}

for part in "${parts[@]}"; do
    "$part"
done
