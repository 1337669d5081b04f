"""Chooses by measuring. It times the user's own call on a `Plan`, so it stands above ``_api``.

``tune`` is the way in, and ``tuner`` races the candidates. ``search`` has a language model write
more of them, through the client in ``agents``. ``chart`` draws the outcome.
"""
