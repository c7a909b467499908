"""Jobs for worker processes, which have to import what they run."""

import os
import time


def attach_pid(job):
    return job, os.getpid()


def write_pid_and_sleep(directory):
    (directory / str(os.getpid())).touch()
    time.sleep(600)
