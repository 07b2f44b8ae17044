import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import flash_stand_in
from tam.backends import flash2, flash_kernel

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # one core each, for the workers and their children
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which are not part of the project."""
    if "TAM_TEST_DATA" not in os.environ:
        pytest.skip("set TAM_TEST_DATA to a folder of the public data sets")
    return Path(os.environ["TAM_TEST_DATA"])


@pytest.fixture
def flash_on_cpu(monkeypatch):
    """Backend flash2, with a stand-in for the package and the CPU for a GPU."""
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", flash_stand_in)
    monkeypatch.setattr(flash_kernel, "_is_cuda", lambda device: True)
    yield flash_stand_in
    flash2._self_check.cache_clear()
