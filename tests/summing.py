"""A parent and enrolled devices in a secure sum of given vectors. Each request finds its device freshly started."""

import functools
from unittest.mock import patch

import numpy as np
import torch

from fedtier.client import secure
from fedtier.common.aggregation.averaging import Mean
from fedtier.common.compression.update import Update
from fedtier.common.config.loading import load_settings
from fedtier.common.model.architectures import build
from fedtier.common.model.model import Model
from fedtier.common.privacy.secure.messages import question_in
from fedtier.common.privacy.summands import Summed
from fedtier.common.protocol.inbox import Inbox
from fedtier.common.protocol.messages import Reply, Request, RoundId, pack, unpack
from fedtier.common.protocol.run_setup import RunSetup, RunSetups, frozen_digest
from fedtier.common.storage.store import MemoryStore
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from fedtier.link.flower import sums
from fedtier.link.flower.aggregator import Aggregator
from fedtier.link.flower.children import OurChildren
from fedtier.link.flower.messages import answer, body_of, node_id
from fedtier.link.flower.poll import drive
from fedtier.link.pki.authority import Authority
from fedtier.link.pki.credentials import FILE, load_credentials
from fedtier.link.pki.signing import enrolled_signer

TASK, ROWS = TaskSpec((2,), ("a", "b")), Examples(torch.ones(2, 2), torch.tensor([0, 1]))
STEPS = ["train", "Share", "Mask", "Confirm", "Unmask"]


def signer_in(folder, authority, name, role="client", days=1):
    (folder / FILE).write_bytes(authority.issue(name, role, [], days))
    return load_credentials(folder, role)


def step_of(request):
    return type(question_in(request.question)).__name__ if request.query else "train"


class Recorded:
    """Summands that keep the totals, and move no weight."""

    length = 50

    def __init__(self, width):
        self.width, self.totals = width, []

    def bits(self, group):
        return self.width + (group - 1).bit_length()

    def read(self, weights, totals):
        self.totals += totals.values()
        return [Summed(Update(0 * weights.parameters, None, weights.buffers), 1, (name,)) for name in totals]


class Summing:
    def __init__(self, folder, devices, group, *, width=20, settings=()):
        self.names, self.authority = [f"d{number:02}" for number in range(devices)], Authority.generate()
        self.signers = {name: enrolled_signer(signer_in(folder, self.authority, name)) for name in self.names}
        self.stores, self.summands = {name: MemoryStore() for name in self.names}, Recorded(width)
        given = {"preset": "fedavg", "privacy.group": group, "topology.fraction": 1, "model.hidden": [2]}
        checked = load_settings(None, given | dict(settings))
        model = Model(build(checked.model, TASK, checked.seed, None), TASK, checked.client.train)
        self.setup, self._setups = RunSetup(checked, model, ROWS, ROWS, frozen_digest(model)), RunSetups()
        rng, half = np.random.default_rng(0), 2 ** (width - 1)
        self.vectors = {name: np.r_[-half, half - 1, rng.integers(-half, half, 48)] for name in self.names}
        self.heard = []  # (device, request, reply)
        self.restart()

    def restart(self):
        """A parent that has lost all that it knew."""
        children = OurChildren("0123abcd", self.setup, edges=False)
        with patch.object(sums, "summands_for", lambda setup: self.summands):
            self.parent = Aggregator("server", self.setup.settings, self.setup.model, ROWS, [Mean()], children)

    def ask(self, name, request):
        participant = secure.SumParticipant(self.stores[name], self.signers[name])
        with patch.object(secure, "shared_summands", lambda setup: self.summands):
            reply = participant.step(request) or Inbox(self.stores[name], self._setups).open(request)
            reply = reply if isinstance(reply, Reply) else participant.begin(request, reply)
            reply = reply if isinstance(reply, Reply) else participant.reply(self.vectors[name])
        self.heard.append((name, request, reply))
        return reply

    def round(self, number, wire=None, present=None):
        """The totals that open, and the verdicts. `wire(name, request, ask)` gives the reply, or None for none."""
        names, self.summands.totals = {node_id(name): name for name in present or self.names}, []

        def complete(poll):
            while messages := poll.requests():
                for message in messages:
                    name, request = names[message.metadata.dst_node_id], unpack(body_of(message), Request)
                    ask = functools.partial(self.ask, name)
                    if reply := wire(name, request, ask) if wire else ask(request):
                        poll.receive([answer(message, pack(reply))])

        outcome = drive(self.parent.round(RoundId(number), {name: node for node, name in names.items()}, 1.0), complete)
        self.verdicts = {verdict.node: verdict for verdict in outcome.verdicts}
        return [total.values.tolist() for total in self.summands.totals]

    def total(self, names):
        return sum(self.vectors[name] for name in names).tolist()

    def with_verdict(self, kind):
        return [name for name, verdict in self.verdicts.items() if verdict.verdict == kind]

    def said(self, step):
        """Each device's last request and reply of that step."""
        return {name: (request, reply) for name, request, reply in self.heard if step_of(request) == step}


def dropping(names, step):
    return lambda name, request, ask: None if name in names and step_of(request) == step else ask(request)
