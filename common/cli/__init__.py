"""The commands. `tools/*.py` and the installed `defectdet` both come through `run`.

A command's module has `add_arguments(parser)` and `main(arguments)`, and imports the heavy libraries inside `main`.
"""

import argparse
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from common.errors import UserError

COMMANDS = ("train", "evaluate", "predict", "check_data", "export", "explain", "benchmark", "reproduce", "compare")
USAGE_HINT = "Settings have no dashes, as in epochs=30; --help lists the options."
OUT_OF_MEMORY = (
    "Out of memory. Lower batch_size (images_per_step accumulates gradients to make up for it), image_size, "
    "cache_gb or workers."
)


def run(command: str, words: Sequence[str] | None = None, program: str | None = None) -> int:
    """Returns the exit status: 2 for a mistake that the user can put right, 130 when interrupted."""
    module = importlib.import_module(f"common.cli.{command}")
    parser = argparse.ArgumentParser(
        program, description=module.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.error = lambda message: parser.exit(2, f"error: {message}. {USAGE_HINT}\n")  # type: ignore[method-assign]
    module.add_arguments(parser)
    arguments = parser.parse_intermixed_args(words)
    for stream in (sys.stdout, sys.stderr):  # a class or file name must not crash a console that cannot show it
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    stops: list[int] = []

    def stop(number: int, _: object) -> None:
        stops.append(number)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return module.main(arguments) or 0
    except BrokenPipeError:  # as in `check_data | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (KeyboardInterrupt, Exception) as error:
        # A scheduler signals the workers too, and their death may be what shows first.
        if stops or not isinstance(error, Exception):
            print("Stopped." + getattr(module, "WHEN_STOPPED", ""), file=sys.stderr)
            return 130
        if (message := _explain(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _explain(error: Exception) -> str | None:
    text = str(error)
    if "Original Traceback" in text and (isinstance(error, UserError) or "UnreadableImage" in text):
        return text.strip().splitlines()[-1].partition(": ")[2]  # a worker's error arrives wrapped in its traceback
    if isinstance(error, UserError):
        return text
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return OUT_OF_MEMORY
    if "DataLoader worker (pid" in text or "shared memory" in text:
        return (
            "A loader process died, most often for lack of memory. Go on with --resume and a lower "
            "cache_gb, or workers=0."
        )
    if isinstance(error, OSError):
        return f"{error.filename or 'A file'}: {error.strerror or text}."
    return None


def main() -> int:
    command = sys.argv[1].replace("-", "_") if len(sys.argv) > 1 else ""
    if command in COMMANDS:
        return run(command, sys.argv[2:], f"defectdet {command}")
    summaries = {name: (importlib.import_module(f"common.cli.{name}").__doc__ or "") for name in COMMANDS}
    lines = [f"  {name:<11} {summary.splitlines()[0]}" for name, summary in summaries.items()]
    print("\n".join([f"usage: defectdet {{{','.join(COMMANDS)}}} ...", "", *lines]))
    return 0 if command in ("_h", "__help") else 2
