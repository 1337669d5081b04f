"""What runs an operation on a device.

backend.py says what each back end fills in, and lookup.py finds the one for a call's operands.
code.py holds what the two code generators share.
"""
