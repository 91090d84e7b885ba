"""Garbage collector settings that shorten the startup and exit of bertc's processes."""

import atexit
import gc
import sys


def limit_full_collections() -> None:
    """Make full garbage collections rare, and skip the one at exit.

    Importing torch creates a million long-lived objects. Scanning them took half the time of a short job.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton's bindings report every object that is still alive at exit as a leak.
    if "triton" not in sys.modules:
        gc.freeze()
