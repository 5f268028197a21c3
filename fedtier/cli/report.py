"""`fedtier report`."""

from fedtier.cli.options import Run


def report(run: Run) -> None:
    """Write RUN/report.html again, also for a run that has not finished."""
    from fedtier.report.page import write_report

    print(write_report(run))
