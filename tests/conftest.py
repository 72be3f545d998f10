import os
import tempfile

import pytest
import torch

os.environ.setdefault("LRPILOT_CACHE", os.path.join(tempfile.gettempdir(), "lrpilot-test-cache"))  # noqa: PTH118
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
