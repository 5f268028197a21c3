"""Names of files and of store keys that several modules share. Stored runs depend on these spellings."""

from enum import StrEnum

RUN_FILE = "run.json"
SUMMARY_FILE = "summary.json"
SERVER_SCOPE = "server"


class RunKey(StrEnum):
    """What a RUN's checkpoint stores, apart from the state of its nodes."""

    IDENTITY = RUN_FILE  # a copy of that file
    TOTALS = "totals"
    STARTED = "started"  # present once enough of a deployed fleet has joined
    FINISHED = "finished"  # the number of rounds for which the results were written
    SCORES = "scores"  # the devices', after the last round
    DESCRIPTION = "description"  # the sum of the devices', from which the schema was made


class NodeKey(StrEnum):
    """What a node stores, apart from `ChildKey` and `ParentKey`."""

    ROSTER = "muster"
    PARENT = "parent"  # the address that it last worked for
    LAST_HEARD = "heard"  # the parent of its last notice, and when the server issued that
    LAST_REQUEST = "asked"
    LAST_REPLY = "reply"
    ENDING = "holds"  # how the run has ended for this node
    NOTICE = "notice"
    REVOKED = "revoked"
    INSTALLED = "models"  # the digests of the models that a device has had
    ROWS = "rows"  # the rows that a device began the run with
    ROWS_OF = "rows/name"  # their name
    SNAPSHOT = "rows/snapshot"  # or, for a table, the index of the file that has them
    DESCRIBED = "rows/described"  # how many rows each of its tables had then
    FINAL = "final"  # the request that brought an edge the final model
    PROGRESS = "progress"  # of an edge within a server round


def device_scope(name: str) -> str:
    """The scope of a simulated device in a RUN's checkpoint."""
    return f"device/{name}"


def edge_scope(name: str) -> str:
    return f"edge/{name}"
