"""The program that tests a model's code inside a sandbox. It has two processes.

The *solution* process runs the model's code. The *checker* has the tests, and makes the verdict. The solution is forked
before the checker reads the tests, and only plain values pass between the two. So the model's code can't read the
expected values, change how they are compared, or write the verdict.

These files also run on a SandboxFusion server, so they use only the standard library of Python 3.10.
"""
