"""Runs `rubato serve`, and takes the same options. `--voice DIRECTORY` gives its VOICE.

python demos/server
"""

import argparse
import sys

from rubato_sdk.cli import main

parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--voice", nargs=1, default=[])
options, other_arguments = parser.parse_known_args()
sys.argv = ["rubato", "serve", *options.voice, *other_arguments]
main()
