import os
import time

import pytest

from bertc.corpus.parallel import run_parallel
from bertc.errors import UserError

pytestmark = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")


def test_results_are_in_input_order():
    def process_item(seconds):
        time.sleep(seconds)
        return seconds, os.getpid()

    seconds, pids = zip(*run_parallel(process_item, [0.1, 0, 0.01], 2, "Test"), strict=True)
    assert seconds == (0.1, 0, 0.01) and os.getpid() not in pids


def test_worker_error_terminates_other_workers(tmp_path):
    def process_item(item):
        if item == "bad":
            raise UserError("line 3")
        time.sleep(20)
        (tmp_path / "finished").touch()

    with pytest.raises(UserError, match="line 3"):
        run_parallel(process_item, ["slow", "bad"], 2, "Test")
    assert not (tmp_path / "finished").exists()
