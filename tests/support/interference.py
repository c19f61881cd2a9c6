"""Things that happen to a run while it works."""

import contextlib

from shardflow.transfer import progress


@contextlib.contextmanager
def midway(action):
    """Do something once, when a run has written half of its bytes."""
    actions = [action]
    token = progress.listener.set(lambda done, total: actions and done > total / 2 and actions.pop()())
    try:
        yield
    finally:
        progress.listener.reset(token)
    assert not actions
