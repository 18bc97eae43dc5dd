"""A courier is a child process that talks to an object store for one run, under its trainer's settings.

The stores' libraries read credentials from the whole process's environment, and one agent serves jobs that
have different ones. It also spares the agent their imports, their memory and their hold on the GIL.
"""
