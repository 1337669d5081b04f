"""Has a language model write a kernel for one matrix. Only `tune` with an agent imports this.

contest.py runs one search. loop.py holds the conversation, which briefing.py opens. A candidate
meets contract.h, which contract.py fills in for the case and example.py shows at work. verifier.py
starts child.py, which checks the candidate (checks.py) on guarded memory (rigs.py) and times it. A
plan runs the winner through _planner/written.py.
"""
