"""The rewards that come with rollgrove."""
