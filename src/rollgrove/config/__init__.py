"""The typed, frozen and strict configuration, and how it is read."""

from rollgrove.config.load import ConfigSource, Overrides, load_config
from rollgrove.config.schema import FROM_PYTHON, Config

__all__ = ["FROM_PYTHON", "Config", "ConfigSource", "Overrides", "load_config"]
