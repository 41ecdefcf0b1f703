"""Records a story, chooses where the power goes, and checks what is left."""

import itertools
import random

import trio

from power_loss import checks, disk, stories
from power_loss.trace import Kind, read_tree, record


def record_story(recorder, folder, name, *, setup=""):
    """`setup` is Python that the recorded process runs first. Raises if the trace does not explain the real files."""
    stories.prepare(name, folder / name)
    trace = record(recorder, folder / name, "-c", f"{setup}\nfrom power_loss.stories import main\nmain({name!r})")
    replayed, real = disk.image(trace, None, disk.keep_all), read_tree(trace.root)
    missed = [str(path) for path in {*replayed, *real} if replayed.get(path, False) != real.get(path, False)]
    assert not missed, f"the recorder missed changes to {missed}"
    return trace


def worst_cuts(trace):
    """Just before each sync ends, and at the end. An earlier cut has no other images, and no more to answer for."""
    syncs = [index for index, each in enumerate(trace.records) if each.kind is Kind.SYNC]
    return [*syncs, len(trace.records)]


def choose(traces, seed):
    """For ever gives a trace, a cut and the seed of a loss. A round has each worst cut, and some from anywhere."""
    chance = random.Random(seed)
    while True:
        places = [(trace, cut) for trace in traces for cut in worst_cuts(trace)]
        places += [(trace, chance.randrange(len(trace.records))) for trace, _ in places[::4]]
        chance.shuffle(places)
        for trace, cut in places:
            yield trace, cut, chance.getrandbits(32)


def check_images(traces, count, seed):
    """Gives each image's name, its tree and its faults."""
    for trace, cut, loss_seed in itertools.islice(choose(traces, seed), count):
        chance = random.Random(loss_seed)
        tree = disk.image(trace, cut, disk.lose_all if chance.random() < 0.2 else disk.lose_some(chance))
        yield f"{trace.root.name}-{cut}-{loss_seed}", tree, check_image(trace, cut, tree)


def check_image(trace, cut, tree):
    # A session's directory is stored as an absolute path, so the image takes the place of the real files.
    disk.write_tree(trace.root, tree)
    return trio.run(checks.faults, trace, cut)
