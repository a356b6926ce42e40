"""A recovery that does harm is repeated at a lower learning rate, or else undone."""

from unittest import mock

import deepinv
from deepinv.evaluation import fidelity
from deepinv.models import fashion
from tests.commands import no_exports
from tests.reference import close

FED = {"input_size": (1, 28, 28), "mean": fashion.MEAN, "std": fashion.STD, "progress": False}
BRIEF = {"control": "pink", "steps": 4, "eval_holdout": 0, "ratio": 0.4}


@no_exports()
def test_a_harmful_recovery_is_repeated_at_a_tenth_of_the_rate():
    gentle = deepinv.prune(fashion.teacher(), **FED, **BRIEF, lr=2**-9)
    # The doubt whether drawn images stand for real ones must not hide the harm.
    with mock.patch.object(fidelity, "error_uncertainty", return_value=100.0):
        repeated = deepinv.prune(fashion.teacher(), **FED, **BRIEF, lr=10 * 2**-9)
    assert repeated.summary["recovered"] and "repeated" in repr(repeated)
    close(repeated.model.state_dict(), gentle.model.state_dict(), 0)
