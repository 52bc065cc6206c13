"""From a graph to running programs: `placement`, then `plan`, then `executor`."""
