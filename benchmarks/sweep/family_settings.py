"""The settings of those families for which the general rules of `tiny_configs.py` are not enough."""

FAMILY_SETTINGS: dict[str, dict] = {}
