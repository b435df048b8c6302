#!/usr/bin/env bash
# usage: sbatch slurm-job.sh COMMAND...
# A job that frees its GPU while it is suspended. Slurm sends every process SIGTSTP, and SIGSTOP two seconds later.
#SBATCH --gpus=1

# The program ignores the first, so that it can still be checkpointed.
(trap '' TSTP && exec cuwake run --engine direct -- "$@") <&0 &
program=$!
trap 'cuwake checkpoint "$program" >&2' TSTP
trap 'cuwake restore "$program" --wait 24h >&2' CONT
while kill -0 "$program" 2>/dev/null; do
    wait "$program"
done
wait "$program"
