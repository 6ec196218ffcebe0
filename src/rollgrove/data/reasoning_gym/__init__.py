"""The generated tasks of the reasoning-gym library, as a data source."""
