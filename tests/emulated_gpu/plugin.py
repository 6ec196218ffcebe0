"""The pytest plugin of the GPU suite: `pytest -p emulated_gpu.plugin -m gpu`."""

import emulated_gpu

DEVICE = emulated_gpu.use_gpu_or_emulate()


def pytest_report_header():
    return DEVICE


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_sep("=", DEVICE)
