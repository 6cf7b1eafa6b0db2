#!/bin/sh
# Fine-tunes the released codec's decoder on every GPU, which keeps corpora and language models valid:
# sh tokenizers/finetune.sh SOURCE OUT [OPTIONS]. With `--train all` it trains a new codec instead.
exec torchrun --nproc-per-node gpu --no-python rubato train codec --save-every 2000 \
    --start-from rubato --train decoder "$@"
