"""The process of a party's first job is forked in advance, so that FLARE is imported only once."""

import json
import os
import random
import sys
from typing import Any

from nvflare.app_common.job_launcher import process_launcher
from nvflare.fuel.f3.streaming import stream_utils
from nvflare.utils.process_utils import ProcessAdapter


def fork_for_a_job() -> list[str] | None:
    """Before any thread starts. The parent gets None, and the child waits for the job's command."""
    if sys.platform != "linux":  # elsewhere the system's libraries do not survive a fork
        return None
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(reading)
        _hand_first_job_to(child, writing)
        return None
    os.close(writing)
    os.setsid()  # FLARE ends a job by its process group
    with os.fdopen(reading) as pipe:
        if not (order := pipe.read()):  # the parent has ended
            os._exit(0)
    words, environment = json.loads(order)
    os.environ.update(environment)
    stream_utils.sid_base += random.randrange(1 << 32, 1 << 40)  # apart from the parent's streams
    return list(words)


def _hand_first_job_to(child: int, writing: int) -> None:
    spawn = process_launcher.spawn_process

    def hand_over(words: list[str], environment: dict[str, str]) -> Any:
        process_launcher.spawn_process = spawn
        try:
            with os.fdopen(writing, "w") as pipe:
                json.dump([words, environment], pipe)
        except BrokenPipeError:  # somebody has ended it
            return spawn(words, environment)
        return ProcessAdapter(pid=child)

    process_launcher.spawn_process = hand_over
