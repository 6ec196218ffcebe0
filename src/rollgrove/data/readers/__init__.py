"""Reading rows from files, globs, the Hugging Face hub or Python objects."""
