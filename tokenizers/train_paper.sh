#!/bin/sh
# The authors' recipe from scratch, with 64 crops a step over 4 GPUs:
# sh tokenizers/train_paper.sh SOURCE OUT [OPTIONS]. Run it again to resume.
exec torchrun --nproc-per-node 4 --no-python rubato train codec --save-every 2000 "$@"
