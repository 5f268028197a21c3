"""A bound on SGD's steps where no one rate is safe (Polyak's step size; Loizou et al. 2021).

SGD diverges at a rate above 2/λ, where λ is the loss's largest curvature. For an amount that is learnt from windows, λ
grows with the steps and the columns of a window, which are much alike, and it differs between devices. Whitening
lengthens a classifier's steps in the directions in which a layer's inputs were faint at the start, and λ soars when
training moves the inputs there. A step that overshoots gives itself away: its slope promises to take more off the loss
than there is.
"""

import math

from fedtier.common.runtime.arrays import Array, namespace
from fedtier.common.training.job import Job


def is_bounded(job: Job) -> bool:
    spec = job.model.spec
    unsafe = bool(job.whitening) if spec.classes else spec.schema.has_windows
    return job.optimizer == "sgd" and job.model.supervised is not None and unsafe


def allowed_share(job: Job, loss: Array, promised: Array) -> Array:
    """Of a step. `promised` is the rate times the product of the gradient and the step's direction."""
    if classes := job.model.spec.classes:  # below the loss of guessing, a bound would only slow a model that fits well
        loss = loss.clip(min=math.log(len(classes)))
    return namespace(loss).where(promised > loss, loss / promised, 1.0)
