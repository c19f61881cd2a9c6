"""A job for a process of its own. What this imports is loaded once, before the processes are forked."""

import shardflow.storage.s3
import shardflow.verbs.convert
import shardflow.verbs.migrate


def announce_and_run(pipe, verb, source, destination, options):
    pipe.send("started")
    getattr(shardflow, verb)(source, destination, **options)
