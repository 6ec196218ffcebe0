"""Running code that a model has written, without access to the network or to the files of the user."""
