#!/usr/bin/env python3
"""Measures attnc's speed and accuracy. `--help` lists the commands."""

import sys

from benchmarks.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
