"""Has a language model write a kernel for one matrix. Only `tune` with an agent imports this.

The conversation
    ``contest``      runs one search, and times its winner on the user's call
    ``loop``         asks for plans, kernels and improvements
    ``briefing``     writes the opening messages
    ``contract``     fills in ``contract.h``, which a candidate must meet
    ``example``      writes a plain kernel that meets it
Verifying a candidate
    ``verifier``     starts a child process, and reports what became of it
    ``child``        compiles, checks and times the candidate in that process
    ``checks``       draws operands, and compares the result with a float64 one
    ``guard_pages``  runs the candidate on memory that shows stray reads and writes
"""
