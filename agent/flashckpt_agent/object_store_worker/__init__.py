"""The object store worker is a child process that talks to the store for one run, as its trainer would.

The stores' libraries read credentials from the whole process's environment, and one agent serves jobs that
have different ones. A child also spares the agent their imports, their memory and their hold on the GIL.

`process` is the worker, `client` the agent's end, `wire` what passes between them, and `registry` has one
client for each run.
"""
