"""`fedtier client`: a device as a process of its own."""

import logging
from collections.abc import Callable

from fedtier.client.device import Device
from fedtier.common.architectures import Factory
from fedtier.common.briefing import Briefing, Briefings
from fedtier.common.examples import Examples
from fedtier.common.files import write_atomically
from fedtier.common.inbox import Order
from fedtier.common.protocol import Reply, Request
from fedtier.common.saved import MODEL_FILE, saved_model
from fedtier.link.child import Place, as_child

log = logging.getLogger(__name__)


def serve_device(place: Place, own: Factory | None, rows: Callable[[Briefing], Examples], draws_as: str) -> None:
    """Until the run is over, or for good with `stay`. `draws_as` is the name that its random draws derive from."""

    def install(order: Order) -> None:
        briefing = order.briefing
        write_atomically(place.state / MODEL_FILE, saved_model(briefing.model, order.weights, briefing.settings.model))
        log.info("the final model is in %s", place.state / MODEL_FILE)

    with as_child(place) as child:

        def fresh() -> Device:
            return Device(draws_as, rows, child.store, Briefings(own), install)

        device = fresh()

        def respond(request: Request) -> Reply:
            nonlocal device
            if child.join(request.run):
                device = fresh()
            return device.reply(request)

        while True:
            child.uplink.check()
            if request := child.uplink.request:
                child.answer(request, respond)
                del request
            elif child.over() and not place.stay:
                return
            else:
                child.changed.wait(1)
                child.changed.clear()
