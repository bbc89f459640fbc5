"""Maps a function over every core. Its processes are forked, so it may be a closure."""

import multiprocessing

_jobs = []


def mapped(function, items):
    _jobs[:] = [(function, item) for item in items]
    with multiprocessing.get_context("fork").Pool() as pool:
        return pool.map(_do, range(len(_jobs)), chunksize=1)


def _do(number):
    function, item = _jobs[number]
    return function(item)
