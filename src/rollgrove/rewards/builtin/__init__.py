"""The built-in rewards. `rollgrove.rewards` exports them under their config names.

If a user passes `functools.partial` of a built-in reward, `code_digest` hashes that built-in's bytecode, docstring and
constants. After an edit to one of the public functions, such a run reports that its code has changed when it resumes.
"""
