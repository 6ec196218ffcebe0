"""Everything that is checked and decided before weights load: inputs, memory and the printed plan."""
