"""The `attnc` command: becomes the native program, which it tells where pip put NVRTC."""

import os
import signal
import sys
from typing import NoReturn

from attnc._location import nvrtc_folders, prefix


def main() -> NoReturn:
    if folders := nvrtc_folders():
        given = os.environ.get("LD_LIBRARY_PATH")
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([given, *folders] if given else folders)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(prefix(), "bin", "attnc")
    try:
        os.execv(program, ["attnc", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"error: can't start {program} ({error.strerror}); reinstall or rebuild attnc")


if __name__ == "__main__":
    main()
