"""Fits the kernel to the matrix.

A call on a plan is one kind of work. On first meeting a work, the plan asks the device for
candidates, picks one by a cost model, and builds that one's format: a list of parts, each a matrix
that an ordinary kernel can walk.

state.py       the inside of a plan: its values, its choices and its prepared executables
structure.py   the edges, which plans share, with the formats that have been built
strategies.py  the kinds of work, and the ways of doing them
choosing.py    the choice among a device's candidates
model.py       the cost model, over the features in features.py and the costs in costs.py
formats.py     the building of a strategy's parts
outcomes.py    what a search for a written kernel was asked, and how it ended
records.py     the stored format of tuning results; pickling.py has that of plans
"""
