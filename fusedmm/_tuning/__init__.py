"""Chooses a plan's strategy by timing the user's own call, so it stands above ``_api``.

``tune``    the public function
``tuner``   times the strategies that the cost model ranks highest
``search``  has a language model write more kernels
``agents``  the bounds on such a model, and a client for chat servers
``chart``   draws the outcome
"""
