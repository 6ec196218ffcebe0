"""Images in the data: from a row's cells to checked files, and to their places in the prompt's messages."""
