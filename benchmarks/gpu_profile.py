"""Find the kernels that take the most time in one step, for sampling and for learning."""

from collections import Counter

from gpu_parts import is_real_gpu
from gpu_peaks import synchronized_time
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

TOP_KERNELS = 15


class StepProfiler:
    """A profiler for a window in the middle of sampling, and for all of learning.

    All of sampling would be millions of kernels. The phases are told apart by counting the samples that have ended.
    """

    def __init__(self, part, samples: int) -> None:
        self._part = part
        self._samples = samples
        self._window_opens = max(1, samples // 3)
        self._window_closes = self._window_opens + max(1, samples // 32)
        self._on_gpu = is_real_gpu(part.hardware)
        self._ended = None

    def begin_step(self) -> None:
        self._ended = 0

    def sample_ended(self) -> None:
        if self._ended is None:
            return
        self._ended += 1
        if self._ended == self._window_opens:
            self._start()
        if self._ended == self._window_closes:
            self._stop("sampling")
        if self._ended == self._samples:
            self._start()

    def end_step(self) -> None:
        self._stop("learning")

    def _start(self) -> None:
        self._profile = profile(activities=[ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU])
        self._profile.start()
        self._started = synchronized_time(self._part.device)

    def _stop(self, phase: str) -> None:
        seconds = synchronized_time(self._part.device) - self._started
        self._profile.stop()
        kernel_seconds = Counter()
        calls = Counter()
        # The raw events, because `key_averages` takes minutes for this many.
        for event in self._profile.profiler.kineto_results.events():
            if event.device_type() == (DeviceType.CUDA if self._on_gpu else DeviceType.CPU):
                kernel_seconds[event.name()] += event.duration_ns() / 1e9
                calls[event.name()] += 1
        top = [
            {"name": name[:100], "seconds": total, "calls": calls[name]}
            for name, total in kernel_seconds.most_common(TOP_KERNELS)
        ]
        self._part.record("profile", phase=phase, seconds=seconds, busy_seconds=kernel_seconds.total(), kernels=top)
