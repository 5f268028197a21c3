"""The FLEET folder: the signing key, the server's credentials, who is enrolled and what is revoked."""

import difflib
import ipaddress
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import filelock
import msgspec

from fedtier.common.errors import InputError
from fedtier.common.storage.files import as_json, names_in, write_atomically, writing
from fedtier.common.storage.status import NAME_PATTERN, Role
from fedtier.link.pki import credentials
from fedtier.link.pki.authority import Authority
from fedtier.link.pki.credentials import (
    SPOKEN,
    UNREADABLE,
    Credentials,
    certificate_pem,
    identify,
    load_credentials,
    read_private,
)

FORMAT = 1
REGISTER = "fleet.json"
AUTHORITY = "authority.pem"
REVOKED = "revoked.json"  # apart from the register, which grows with the fleet: a server reads this every second
LOCK = ".lock"
SERVER = "server"
DAYS, MAX_DAYS = 1825, 36500
HOST_PATTERN = r"(?=.{1,253}\Z)([A-Za-z0-9_][A-Za-z0-9_-]{0,62}\.)*(?!\d+\Z)[A-Za-z0-9_][A-Za-z0-9_-]{0,62}"


class RegisterEntry(msgspec.Struct):
    role: Role
    hosts: list[str] = []
    serials: list[str] = []  # of every certificate that it was issued, oldest first
    delivered: bool = False  # whether the newest reached its folder


class Register(msgspec.Struct):
    format: int
    members: dict[str, RegisterEntry] = {}


@dataclass(frozen=True)
class Enrolment:
    """What `enrol` is asked to do."""

    names: Sequence[str] = ()
    role: Literal["edge", "client"] | None = None
    out: Path | None = None
    hosts: Sequence[str] = ()  # added to those that each edge has
    server_hosts: Sequence[str] = ()  # likewise; a new one renews the server's certificate
    renew: bool = False
    renew_server: bool = False
    days: int = DAYS
    signing_key: Path | None = None  # where that is kept, if not in the FLEET


@dataclass(frozen=True)
class EnrolledNode:
    name: str
    folder: Path
    result: Literal["enrolled", "renewed", "unchanged"]
    remark: str = ""  # how an unchanged node differs from what the user may expect


class FleetFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        _read_register(path)

    def server_credentials(self) -> Credentials:
        return load_credentials(self.path / SERVER, "server")

    def revoked(self) -> frozenset[str]:
        """The revoked serials. The file is replaced whole, so it needs no lock. A lost file is an error."""
        file = self.path / REVOKED
        try:
            return msgspec.json.decode(file.read_bytes(), type=frozenset[str])
        except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _unreadable(file, error) from None

    def revoke(self, name: str) -> int:
        """Revoke every certificate issued to `name` so far. Returns how many were not revoked before."""
        with _locked(self.path):
            nodes = {known: member for known, member in _read_register(self.path).members.items() if known != SERVER}
            if name.lower() == SERVER:
                raise InputError("the server cannot be revoked. If its key is lost to others, enrol a new FLEET.")
            if name not in nodes:
                spellings = {known.lower(): known for known in nodes}
                near = difflib.get_close_matches(name.lower(), spellings, n=1)
                hint = (
                    f"Did you mean {spellings[near[0]]}?" if near else f"{self.path / REGISTER} lists those that are."
                )
                raise InputError(f"{name!r} is not enrolled in {self.path}. {hint}")
            before = self.revoked()
            if fresh := set(nodes[name].serials) - before:
                _write_json(self.path / REVOKED, sorted(before | fresh))
            return len(fresh)


def enrol(path: Path, asked: Enrolment) -> list[EnrolledNode]:
    """Make the FLEET if there is none, and issue what is asked. The server's outcome comes first."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where a parent is closed to us)
        problems = _problems(asked, {}) + _place_problems(path, asked.signing_key)
        # If the folder is there by now, another enrol is at work, and only a look under the lock counts.
        if problems and not os.path.isdir(path):  # noqa: PTH112
            raise InputError(*problems)
        with writing(path):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
    _register_so_far(path)  # so that no lock file is left in a folder that is no FLEET
    with _locked(path):
        register = _register_so_far(path)
        if problems := _problems(asked, register.members) + _place_problems(path, asked.signing_key):
            raise InputError(*problems)
        if not register.members:
            _create_fleet(path, register, asked.signing_key)
        elif asked.signing_key:
            _move_key(path, asked.signing_key)
        return _issue(path, register, asked)


def _register_so_far(path: Path) -> Register:
    with _opening(path):
        return _read_register(path) if names_in(path) else Register(FORMAT)


def _create_fleet(path: Path, register: Register, key: Path | None) -> None:
    """The register is written first: while it has no members, an interrupted creation can start over."""
    if key and os.path.lexists(key):
        raise InputError(f"--signing-key: {key} exists, and a new FLEET gets a new key. Choose another file.")
    with writing(path):
        path.chmod(0o700)
    _write_json(path / REGISTER, register)
    _write_json(path / REVOKED, [])
    write_atomically(key or path / AUTHORITY, Authority.generate().encode(), 0o600)


def _move_key(path: Path, key: Path) -> None:
    """Move the signing key out of the FLEET. It is removed only once its copy has been read back."""
    inside = path / AUTHORITY
    if not os.path.lexists(inside):
        return
    content = _read_authority(inside).encode()
    if not os.path.lexists(key):
        write_atomically(key, content, 0o600)
    if _read_authority(key).encode() != content:
        raise InputError(f"--signing-key: {key} holds the key of another FLEET. Choose another file.")
    with writing(inside):
        inside.unlink()


def _signing_key(path: Path, key: Path | None, register: Register) -> Authority:
    if not os.path.lexists(key or path / AUTHORITY):
        raise InputError(
            f"there is no signing key at {key or path / AUTHORITY}. If it is kept elsewhere, give that file as "
            "--signing-key. If it is lost, restore it from a backup, or enrol every node in a new FLEET."
        )
    authority = _read_authority(key or path / AUTHORITY)
    if key and register.members:
        with suppress(OSError):  # the server's credentials may be what is being renewed
            if certificate_pem(authority.for_nodes) not in (path / SERVER / credentials.FILE).read_bytes():
                raise InputError(f"--signing-key: {key} holds the key of another FLEET. Give that of {path}.")
    return authority


def _issue(path: Path, register: Register, asked: Enrolment) -> list[EnrolledNode]:
    authority, revoked = _signing_key(path, asked.signing_key, register), FleetFolder(path).revoked()
    server = register.members.setdefault(SERVER, RegisterEntry("server"))
    renew_server = asked.renew_server or not set(asked.server_hosts) <= set(server.hosts)
    wanted = [(SERVER, server, path / SERVER, asked.server_hosts, renew_server)]
    if asked.role and asked.out:
        for name in asked.names:
            member = register.members.setdefault(name, RegisterEntry(asked.role))
            wanted.append((name, member, asked.out / name, asked.hosts, asked.renew))

    outcomes, issued = [], []
    for name, member, folder, hosts, renew in wanted:
        if renew or not (member.delivered or revoked.intersection(member.serials[-1:])):
            outcomes.append(EnrolledNode(name, folder, "renewed" if member.delivered else "enrolled"))
            member.hosts = list(dict.fromkeys([*member.hosts, *hosts]))
            content = authority.issue(name, member.role, member.hosts, asked.days)
            member.serials.append(identify(content).serial)
            member.delivered = False
            issued.append((member, folder, content))
        else:
            outcomes.append(EnrolledNode(name, folder, "unchanged", _remark(member, folder, hosts, revoked)))
    if issued:
        # Recorded before they reach the nodes' folders, so that no certificate exists which `revoke` would miss.
        _write_json(path / REGISTER, register)
        for member, folder, content in issued:
            with writing(folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                folder.chmod(0o700)
            write_atomically(folder / credentials.FILE, content, 0o600)
            member.delivered = True
        _write_json(path / REGISTER, register)
    return outcomes


def _remark(member: RegisterEntry, folder: Path, hosts: Sequence[str], revoked: frozenset[str]) -> str:
    if member.serials[-1] in revoked:
        return "it is revoked"
    if lacking := [host for host in hosts if host not in member.hosts]:
        return f"it was not enrolled for {', '.join(lacking)}"
    return "" if os.path.lexists(folder / credentials.FILE) else f"its credentials are not in {folder}"


def _problems(asked: Enrolment, members: dict[str, RegisterEntry]) -> list[str]:
    problems = [
        f"{flag} {host!r} is no host name or IP address. Give one such as gateway.example.org, without a port."
        for flag, hosts in (("--host", asked.hosts), ("--server-host", asked.server_hosts))
        for host in hosts
        if not _is_host(host)
    ]
    if not 1 <= asked.days <= MAX_DAYS:
        problems.append(f"--days {asked.days} is out of range. Give 1 to {MAX_DAYS}.")
    if asked.hosts and (asked.role == "client" or not asked.names):
        problems.append("--host is for the edges being enrolled. Leave it out, or use --server-host for the server.")
    if not asked.names:
        if not (asked.server_hosts or asked.renew_server or (asked.signing_key and members)):
            problems.append("no NAME is given. Name the nodes to enrol, or give --server-host or --renew-server.")
        return problems
    if asked.role is None:
        problems.append("--role is missing. Give edge or client.")
    if asked.out is None:
        problems.append("--out is missing. Give the folder in which each NAME gets a folder of its own.")
    # Each DIR/NAME may be a volume of its own, in a DIR that is read-only.
    to_make = asked.out and not all(os.path.isdir(asked.out / name) for name in asked.names)  # noqa: PTH112
    out_problems = _folder_problems(asked.out, "--out") if asked.out and to_make else []

    enrolled, seen = {name.lower(): name for name in members}, set()
    for name in asked.names:
        known = enrolled.get(name.lower())
        if not re.match(NAME_PATTERN, name):
            problems.append(
                f"{name!r} cannot be a name. Use up to 63 of A-Z, a-z, 0-9, '.', '_' and '-', "
                "starting with a letter or digit."
            )
        elif name.lower() == SERVER:
            problems.append(f"{name!r} is reserved for the server, which needs no enrolment. Choose another name.")
        elif name.lower() in seen:
            problems.append(f"{name!r} is given twice, ignoring case. Give each name once.")
        elif known and known != name:
            problems.append(f"{name!r} differs only in case from {known}, which is enrolled. Choose another name.")
        elif known and asked.role and members[name].role != asked.role:
            problems.append(
                f"{name} is enrolled as {SPOKEN[members[name].role]}, and a role cannot change. Choose another name."
            )
        elif asked.out and not out_problems:
            file = asked.out / name / credentials.FILE
            if asked.renew or not (known and members[name].delivered):
                problems += _folder_problems(file.parent, "--out")
            if not known and not asked.renew and os.path.lexists(file):
                problems.append(f"{file} is not from this FLEET. Choose another --out, or replace it with --renew.")
        seen.add(name.lower())
    return problems + out_problems


def _is_host(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return re.fullmatch(HOST_PATTERN, host) is not None
    return True


def _place_problems(path: Path, key: Path | None) -> list[str]:
    problems = _folder_problems(path, "FLEET")
    if key and Path(os.path.realpath(key)).is_relative_to(os.path.realpath(path)):
        problems.append(f"--signing-key: {key} is inside the FLEET, which the server reads. Choose a file outside it.")
    elif key and (os.path.isdir(key) or not os.path.isdir(key.parent)):  # noqa: PTH112
        problems.append(f"--signing-key: {key} cannot be a file. Name one in a folder that exists.")
    return problems


def _folder_problems(folder: Path, place: str) -> list[str]:
    nearest = next(part for part in (folder, *folder.absolute().parents) if os.path.lexists(part))
    if os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir():
        return []
    return [f"{place}: {nearest} is not a folder that can be written. Choose another."]


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot change {path}: {error.strerror}. Run this as the user who made the FLEET, on a writable disk."
        ) from None


def _locked(path: Path) -> AbstractContextManager[object]:
    with _opening(path):
        return filelock.FileLock(path / LOCK).acquire()


def _unreadable(file: Path, error: Exception) -> InputError:
    if isinstance(error, PermissionError):
        return InputError(f"cannot read {file}: {error.strerror}. Run this as the user who made the FLEET.")
    state = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "is damaged"
    return InputError(f"{file} {state}. Restore it from a backup, or enrol every node in a new FLEET.")


def _read_register(path: Path) -> Register:
    file = path / REGISTER
    try:
        content = file.read_bytes()
        version = msgspec.json.decode(content, type=dict[str, object]).get("format", FORMAT)
        if version != FORMAT:
            raise InputError(f"{path} has format {version!r}, and this release reads {FORMAT}. Upgrade fedtier.")
        return msgspec.json.decode(content, type=Register)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{path} is no FLEET: it has no {REGISTER}. The first `fedtier enrol` makes one, in a new or empty folder."
        ) from None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _unreadable(file, error) from None


def _read_authority(file: Path) -> Authority:
    try:
        return Authority.decode(read_private(file))
    except InputError:
        raise
    except (OSError, *UNREADABLE) as error:
        raise _unreadable(file, error) from None


def _write_json(file: Path, value: object) -> None:
    write_atomically(file, as_json(value), 0o600)
