"""Schedules, printers and runtimes, a folder for each kind of device."""

from rabbet.backends.gpu.discovery import runtime_for
from rabbet.backends.interpreter import Interpreter
from rabbet.backends.protocol import Backend
from rabbet.base.forks import import_whole
from rabbet.base.settings import config


def backend_for(device: str) -> Backend:
    """The back end that the settings select for a device. Each is imported on use."""
    if device != "cpu":
        return import_whole("rabbet.backends.gpu.backend").Gpu(runtime_for(device))
    if config.backend == "interpreter":
        return Interpreter()
    return import_whole("rabbet.backends.cpu.backend").selected() or Interpreter()
