"""Measure the time and peak memory of a call, on any device."""

import os
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch

Name = TypeVar("Name")

MIN_SAMPLE_SECONDS = 0.02  # quicker calls are repeated within a sample


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seconds(call: Callable[[], object], device: torch.device, times: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(times):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / times


def race(
    calls: Mapping[Name, Callable[[], object]], device: torch.device, repeats: int
) -> dict[Name, list[float]]:
    """Sample each call's seconds. Calls take turns, so that machine drift affects all alike."""
    times = {}
    for name, call in calls.items():
        first = seconds(call, device)  # warm-up; only a quick call needs a second one
        warm = seconds(call, device) if first < 1 or device.type != "cpu" else first
        times[name] = max(1, int(MIN_SAMPLE_SECONDS / warm))
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            samples[name].append(seconds(call, device, times[name]))
    return samples


def quartiles(samples: list[float]) -> list[float]:
    return np.percentile(samples, [25, 50, 75]).tolist()


def peak_megabytes(call: Callable[[], object], device: torch.device) -> float | None:
    """Make a call, and return the peak tensor memory that it adds, which is None on MPS."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    if device.type != "cpu":
        call()
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it announces every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes), default=0) / 1e6
