"""Models that measure something, such as an age, an angle or the places of landmarks."""

from deepinv.models.outputs.kind import OutputKind


class Regression(OutputKind):
    """A row of numbers, each of which is compared on its own scale."""

    name = "regression"
    passing_fidelity = 88.0
