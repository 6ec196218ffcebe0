"""The config: its schema (typed, frozen and strict), and loading it from YAML with overrides."""

from rollgrove.config.load import ConfigSource, load_config
from rollgrove.config.overrides import Overrides
from rollgrove.config.schema import FROM_PYTHON, Config

__all__ = ["FROM_PYTHON", "Config", "ConfigSource", "Overrides", "load_config"]
