import os

# test_machines.py runs these in processes of their own.
collect_ignore = [] if "ACL_SIMULATOR_DEVICES" in os.environ else ["on_simulator"]
