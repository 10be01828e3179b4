"""How a task ends without a result. Any other exception is a failure that is worth another try."""


class TakenBack(Exception):
    """The task is no longer wanted, and there is nothing to report."""


class Unfit(ValueError):
    """The model or the data does not suit the job, so trying again on this worker is useless."""


class Rejected(Exception):
    """The coordinator refused the call for good."""
