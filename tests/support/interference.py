"""Things that happen to a run while it works."""

import contextlib
import contextvars

from shardflow.transfer import progress


@contextlib.contextmanager
def midway(action):
    """Do something once, when a run has written half of its bytes.

    Any thread may report progress, so the action is given the context of the first report, which is the run's own.
    """
    actions, contexts = [action], []

    def listen(done, total):
        contexts.append(contextvars.copy_context())
        if actions and done > total / 2:
            contexts[0].run(actions.pop())

    token = progress.listener.set(listen)
    try:
        yield
    finally:
        progress.listener.reset(token)
    assert not actions
