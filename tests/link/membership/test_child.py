from contextlib import contextmanager

from fedtier.common.protocol.messages import Reply, Request, pack, unpack
from fedtier.link.membership.child import Place, as_child
from fedtier.link.monitoring.vitals import Vitals
from tests.deployment.fleet import until
from tests.link.wires import ask, reply_of

RUN = "0" * 8


@contextmanager
def counter(wires, grid):
    """Asks a child that counts, in its store, the requests that it has worked on."""
    place = Place("a", "client", wires.folder / "a", [f"127.0.0.1:{grid.port}"], wires.credentials("a"))
    with as_child(place, Vitals(place.name, place.role)) as child:

        def respond(request):
            child.join(request.run)
            count = int(child.store.get("count") or 0) + 1
            child.store.put("count", b"%d" % count)
            return Reply(request.round_id, "abstained", examples=count)

        def exchange(body):
            ask(grid, "a", body)
            child.answer(until(lambda: child.link.request), respond)
            return unpack(reply_of(grid, "a"), Reply)

        yield exchange


def request(number, run=RUN):
    return pack(Request(run, (number, 0), memoryview(b"model")))


def test_a_repeated_request_gets_the_same_answer_and_changes_the_state_once(wires):
    grid = wires.grid()
    with counter(wires, grid) as exchange:
        assert [exchange(request(1)).examples for _ in range(2)] == [1, 1]
    with counter(wires, grid) as exchange:
        assert [exchange(request(number)).examples for number in (1, 2)] == [1, 2]


def test_a_new_run_starts_from_nothing(wires):
    with counter(wires, wires.grid()) as exchange:
        assert [exchange(body).examples for body in (request(1), request(2), request(2, "1" * 8))] == [1, 2, 1]


def test_a_garbled_request_is_refused_and_the_next_is_answered(wires, logged):
    with counter(wires, wires.grid()) as exchange:
        assert exchange(request(1)[:-2]).kind == "failed"
        logged("refused a request")
        assert exchange(request(1)).examples == 1
