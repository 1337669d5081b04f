"""Whole-graph methods built on the kernels: ordering, embedding and drawing.

``embedding``     `embed` and `layout`
``drawing``       draws a layout with Matplotlib
``reorder``       `reorder`, which numbers the vertices so that neighbours lie together
``partitioning``  `partition`, which splits the vertices into balanced parts
``links``         turns a caller's matrix into the undirected graph that these methods read
"""
