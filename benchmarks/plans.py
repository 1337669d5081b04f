"""Looks into plans, and overrides their choices."""

from fusedmm import Plan
from fusedmm._api.plan import plan_on, state_of
from fusedmm._planning.choosing import Choices
from fusedmm._planning.strategies import Choice, Work


def forced(P: Plan, choice: Choice) -> Plan:
    return plan_on(state_of(P).with_choices(Choices(forced=choice), is_trial=True))


def only_choice(P: Plan) -> tuple[Work, Choice]:
    """Of a plan that has met one kind of call."""
    (((_, work, _), choice),) = state_of(P).chosen.items()
    return work, choice
