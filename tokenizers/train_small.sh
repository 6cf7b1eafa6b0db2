#!/bin/sh
# Trains the small codec on a CPU with each placement, in about an hour of one core for each:
# sh tokenizers/train_small.sh SOURCE OUT. Run it again to resume.
set -e
export OMP_NUM_THREADS=1
rubato train codec "$1" "$2/adaptive" --preset small --workers 1
rubato train codec "$1" "$2/uniform" --preset small --workers 1 --placement uniform
