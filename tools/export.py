"""Run with --help. The command itself is common/cli/export.py."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.cli import run

if __name__ == "__main__":
    sys.exit(run("export"))
