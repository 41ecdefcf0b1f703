"""Cuts the power of recorded runs many times: `make power-loss`."""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from power_loss.cuts import check_images, record_story, worst_cuts
from power_loss.disk import write_tree
from power_loss.stories import STORIES
from power_loss.trace import compile_recorder

MAX_KEPT_IMAGES = 20
MAX_SHOWN_FAULTS = 3
COUNTED = ("prompt", "state", "signal", "approval", "event", "effect")


def main():
    parser = argparse.ArgumentParser(prog="power_loss")
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="tercet-power-loss-"))
    print(f"The traces are in {folder}. They are kept if a check fails, with the first such images.", flush=True)
    recorder = compile_recorder(folder)
    traces = [record_story(recorder, folder, name) for name in STORIES]
    failed, started = 0, time.monotonic()
    for name, tree, faults in check_images(traces, options.images, options.seed):
        if faults:
            print(f"{name}: {'; '.join(faults[:MAX_SHOWN_FAULTS])}", flush=True)
            if (failed := failed + 1) <= MAX_KEPT_IMAGES:
                write_tree(folder / name, tree)
    seconds = time.monotonic() - started
    for name, count in {**_count(traces), "images": options.images, "images with faults": failed}.items():
        print(f"{count:12,}  {name}")
    print(f"{seconds / max(options.images, 1):12.3f}  seconds an image")
    if not failed:
        shutil.rmtree(folder)
    return bool(failed)


def _count(traces):
    notes = Counter(kind for trace in traces for kind, *_ in trace.notes())
    return {
        "records": sum(len(trace.records) for trace in traces),
        "syncs": sum(len(worst_cuts(trace)) - 1 for trace in traces),
        **{f"{kind} notes": notes[kind] for kind in COUNTED},
    }


if __name__ == "__main__":
    sys.exit(main())
