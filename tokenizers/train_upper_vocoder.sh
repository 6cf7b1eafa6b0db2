#!/bin/sh
# The shipped vocoder's recipe: sh tokenizers/train_upper_vocoder.sh FULL_BAND_RECORDINGS OUT
exec rubato train vocoder "$@" --above mimi \
    --steps 3000 --clip-frames 48 --learning-rate 2e-3 --bfloat16 --save-every 1000
