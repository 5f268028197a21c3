"""`fedtier client`: a device as a process of its own."""

import logging

from fedtier.client.description import described
from fedtier.client.foreign import ForeignClient
from fedtier.client.installed import Installed
from fedtier.client.ledger import KEPT_PRIVATE, LEDGER_FILE, Ledger
from fedtier.client.node import DeviceNode
from fedtier.client.rows import Origin, remembered
from fedtier.client.snapshot import remove_unused
from fedtier.common.config.settings import Settings
from fedtier.common.model.saved import Code, note_code, saved_model
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.messages import Query, Reply, Request
from fedtier.common.protocol.own_code import OwnCode
from fedtier.common.protocol.run_setup import RunSetups
from fedtier.common.storage.content import Content
from fedtier.link.membership.child import Place, as_child
from fedtier.link.monitoring.vitals import Vitals
from fedtier.link.pki.signing import enrolled_signer

log = logging.getLogger(__name__)


def serve_device(
    place: Place, settings: Settings, own: OwnCode, rows: Origin | ForeignClient, code: Code | None, vitals: Vitals
) -> None:
    """Serve until the run ends, or for ever with `stay`. `settings` are the device's, and `code` locates the model."""
    installed, digest = Installed(), ""  # the digest is that of the server's model file
    with as_child(place, vitals, installed.check) as child:

        def install(instruction: TrainInstruction) -> None:
            setup = instruction.setup
            note_code(place.state, code)

            def personal() -> Content | None:
                own = device.personal(instruction) or instruction.weights
                if (threshold := device.own_threshold(instruction, own)) is None and own is instruction.weights:
                    return None
                log.info(
                    "this device has %s",
                    "its own alarm threshold" if own is instruction.weights else "a personal model",
                )
                threshold = instruction.threshold if threshold is None else threshold
                return saved_model(setup.model, own, setup.settings.model, threshold=threshold)

            content = saved_model(
                setup.model,
                instruction.weights,
                setup.settings.model,
                digest,
                instruction.threshold,
                partial=setup.partial,
            )
            installed.install(child, content, personal)

        def fresh() -> DeviceNode:
            remove_unused(place.state, child.store)
            source = rows if isinstance(rows, ForeignClient) else remembered(rows, child.store, place.state)
            node = DeviceNode(place.name, source, child.store, RunSetups(own, small=True), install)
            node.participant.signer = enrolled_signer(place.credentials) if place.credentials else None
            node.ledger = Ledger(child.store, settings, place.state / LEDGER_FILE)
            return node

        device = fresh()

        def respond(request: Request) -> Reply:
            nonlocal device, digest
            digest = request.file
            if child.join(request.run):
                device = fresh()
            if request.query == Query.DESCRIBE and settings.privacy.is_on:
                return Reply(request.round_id, "abstained", reason=KEPT_PRIVATE)
            if request.query == Query.DESCRIBE:
                return described(request, rows, child.store)
            reply = device.reply(request)
            vitals.device_quality = device.quality
            return reply

        while True:
            child.link.check()
            installed.check(child)
            child.note_withheld()
            if request := child.link.request:
                child.answer(request, respond)
                del request
            elif child.over() and not place.stay:
                return
            else:
                child.changed.wait(1)
                child.changed.clear()
