"""The `code` reward: find the code in a response, read the tests in a row, and run them in the sandbox."""
