"""What the providers for Inspect and Harbor share.

Each provider writes its task as compose files, a `Definition`, which builds its images once and starts an
`Environment` for each sample or trial. `settings` reads the operator's choices, and `outcomes` tells a command's
failure from the sandbox's.
"""
