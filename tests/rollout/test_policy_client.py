import os
import signal

import numpy as np
import pytest

from clapboard.dataset.model import Column, DatasetSpec
from clapboard.errors import ClapboardError
from clapboard.rollout.policy_client import PolicyClient
from tests.support.interpreter.services import write_echo_python
from tests.support.ros import wait_until


def start_client(directory, action_names=("joint",), **options):
    spec = DatasetSpec(30, None, {"observation.state": Column(("joint",)), "action": Column(action_names)}, {})
    return PolicyClient(directory, spec, write_echo_python(directory), **options)


def predict_chunk(client, states, task=""):
    client.request_chunk([{"observation.state": np.array([state], np.float32)} for state in states], task)
    return client.poll_chunk(None).ravel().tolist()


def test_client_samples_history_discards_reply_after_reset_and_reports_death(tmp_path):
    with start_client(tmp_path) as client:
        assert client.poll_info(None).history_length == 3
        assert predict_chunk(client, [1, 2, 3, 4]) == [2, 4]
        assert predict_chunk(client, [3, 4]) == [3, 4]

        client.request_chunk([{"observation.state": np.ones(1)}], "")
        client.reset()
        assert client.poll_chunk(None) is None
        assert predict_chunk(client, [5]) == [-5, -5]
        assert predict_chunk(client, [5]) == [5, 5]

        os.kill(client.pid, signal.SIGKILL)
        with pytest.raises(ClapboardError, match="The policy process was ended by signal 9"):
            wait_until(client.poll_chunk)


def test_poll_chunk_of_hung_policy_raises_after_timeout(tmp_path):
    with start_client(tmp_path, inference_timeout_s=0.05) as client:
        client.poll_info(None)
        with pytest.raises(ClapboardError, match=r"no actions for 0\.05 s"):
            predict_chunk(client, [1], "hang")


def test_poll_info_with_other_action_width_raises(tmp_path):
    with start_client(tmp_path, ("a", "b")) as client, pytest.raises(ClapboardError, match="action has 2"):
        client.poll_info(None)
