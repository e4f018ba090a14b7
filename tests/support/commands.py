"""Commands for a ManagedRollout, sent as the command line and the dashboard send them."""

from rampgate.lifecycle.command_queue import meaning, new_id, result_of, with_commands
from rampgate.spec.load import parse
from rampgate.spec.status import CommandSet


def send(managed, verb, seen=None, **fields):
    """By a sender who saw `seen`, or else the present status. Returns the command's id."""
    public = (seen or managed.status).replace(state=None)
    fields = {"id": new_id()} | meaning(verb, public, fields.get("to")) | fields
    waiting = with_commands(managed.status, parse(CommandSet, {verb: fields}))
    managed.status = managed.status.replace(commands=waiting)
    return fields["id"]


def result(managed, sent):
    return result_of(managed.status, sent)


def outcome(managed, verb, seen=None, **fields):
    """Send it, and let the controller look."""
    sent = send(managed, verb, seen, **fields)
    managed.look()
    return result(managed, sent).outcome
