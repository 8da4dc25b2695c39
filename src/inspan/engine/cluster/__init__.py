"""Running ranks on the machines of a Ray cluster.

Ray is optional, and reads its settings as it is imported. So `attach` comes first: only `attach`
and `nodes` may be imported before it has run.
"""
