"""What a plugin implements. It imports nothing of the graph, the scheduler or the commands."""
