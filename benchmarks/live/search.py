"""Finds the most users that a server carries."""

import math
from collections.abc import Callable

from benchmarks.workload import Figures

STEP = 1.12
MOST_USERS = 4000


def most_users(load: Callable[[int], Figures], guess: int, most: int = MOST_USERS) -> Figures:
    """The figures of the largest load that is carried, to within `STEP`. Its strides grow until it has both sides."""
    best: Figures = {"users": 0, "cpu_seconds": 0, "megabytes": 0}
    refused, users, stride = math.inf, guess, STEP
    while best["users"] < most and refused > math.ceil(max(best["users"] * STEP, best["users"] + 1)):
        if (figures := load(users))["is_carried"]:
            best = figures
        else:
            refused = users
        if refused == math.inf:
            users = min(math.ceil(users * stride), most)
        elif not best["users"]:
            users = max(int(users / stride), 1)
        else:
            users = max(round(math.sqrt(best["users"] * refused)), int(best["users"]) + 1)
        stride = min(stride * stride, 2)
    return best
